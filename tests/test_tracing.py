"""The tracer's rules, judged by the values: each row carries its own position's number."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import eigenstream as es

SIZE = 4  # of the batch, the length and the width alike, so that no shape gives anything away
ORDER = torch.randperm(SIZE * SIZE, generator=torch.Generator().manual_seed(0))
KEYS = ORDER.view(SIZE, SIZE) % SIZE


def written(rows, write):
    write(target := torch.empty_like(rows.flatten(0, 1)), rows.flatten(0, 1))
    return target.view_as(rows)


def filled(rows):
    target = torch.zeros(rows.shape)
    for step in range(SIZE):
        target[:, step] = rows[:, KEYS[0, step].item()]
    return target


def by_heads(rows):
    heads = rows.unflatten(2, (2, 2)).transpose(1, 2).flatten(0, 1)
    mixed = heads @ torch.eye(2).expand(len(heads), -1, -1)
    return mixed.unflatten(0, (SIZE, 2)).transpose(1, 2).flatten(2)


# Each takes and gives batch×length×width, and keeps every row's values.
MOVES = {
    "transpose": lambda x: x.transpose(0, 1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(1, 0),
    "by heads": by_heads,
    "filled": filled,
    "cat": lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
    "stack": lambda x: torch.stack(x.unbind(1)[::-1]),
    "repeat": lambda x: x[:2].repeat(2, 1, 1),
    "repeat_interleave": lambda x: x[:, :2].repeat_interleave(2, 1),
    "index": lambda x: x.flatten(0, 1)[ORDER].view_as(x),
    "two keys": lambda x: x[KEYS, KEYS.T],
    "flags": lambda x: torch.cat([x[KEYS > 1], x[KEYS <= 1]]).view_as(x),
    "index_select": lambda x: x.index_select(1, KEYS[0]),
    "gather": lambda x: x.gather(1, KEYS[..., None].expand_as(x)),
    "channels": lambda x: x[..., KEYS[1]],
    "index_put": lambda x: written(x, lambda to, rows: to.__setitem__(ORDER, rows)),
    "index_add": lambda x: written(x, lambda to, rows: to.zero_().index_add_(0, ORDER, rows)),
    "scatter": lambda x: written(x, lambda to, r: to.scatter_(0, ORDER[:, None].expand_as(r), r)),
    "einsum": lambda x: torch.einsum("de,btd->tbe", torch.eye(SIZE), x),
    "linear": lambda x: functional.linear(x, torch.eye(SIZE)),
    "convolution": lambda x: functional.conv1d(x.mT, torch.eye(SIZE)[..., None]).mT,
    "copies summed": lambda x: (
        x[:, :, None].expand(-1, -1, 2, -1).reshape(-1, 2, SIZE).mean(1).view_as(x)
    ),
    "a summary added": lambda x: x + 0 * x.mean(1, keepdim=True) + 0 * x[:, :1],
    "attention": lambda x: 0 * (x @ x.mT).softmax(-1) @ x + x,
}


class Moving(nn.Module):
    def __init__(self, moves):
        super().__init__()
        self.moves, self.layer = moves, nn.Identity()

    def forward(self, rows, attention_mask):
        for move in self.moves:
            rows = move(rows)
        return self.layer(rows)


def check(moves):
    numbers = torch.arange(1.0, SIZE * SIZE + 1).view(SIZE, SIZE)
    real, model = ORDER.view(SIZE, SIZE) % 3 > 0, Moving(moves)
    with es.attach(model, "layer", 1) as tap:
        for _ in range(2):  # the second may go by the first's plan
            seen = model(numbers[..., None].repeat(1, 1, SIZE), real)[..., 0].flatten()
    kept = seen[torch.isin(seen, numbers[real])]
    assert tap.counts["layer"] == 2 * len(kept)
    if len(kept):
        assert float(tap.result()["layer"].mean[0]) == pytest.approx(float(kept.mean()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_chains_of_moves(mode):
    chains = [[name] for name in MOVES]
    chains += [random.Random(seed).sample(list(MOVES), 3) for seed in range(40)]
    for chain in chains:
        with mode():
            try:
                check([MOVES[name] for name in chain])
            except (AssertionError, ValueError) as error:
                raise AssertionError(chain) from error


def overwritten(rows):
    rows = rows.clone()
    rows[0, :, :2] = rows[1, :, :2].flip(0)
    return rows


@pytest.mark.parametrize(
    "move",
    [
        overwritten,
        lambda x: x.mT,
        lambda x: functional.pad(x, (0, 0, 1, -1)),
        lambda x: (torch.eye(SIZE * SIZE)[ORDER] @ x.flatten(0, 1)).view_as(x),
    ],
    ids=["a part overwritten", "positions as channels", "padding of its own", "a dense dispatch"],
)
def test_what_cannot_be_followed_is_refused(move):
    with pytest.raises(ValueError, match=r"^'layer': its positions.*could not be matched"):
        check([move])


def test_a_kernel_that_is_no_operator_is_followed_by_its_shape():
    def kernel(rows):
        (made := torch.empty(rows.shape)).numpy()[:] = rows.numpy()
        return made

    check([kernel])
