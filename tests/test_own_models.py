"""Models that people write themselves, judged against their samples run one by one."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

import eigenstream as es
from tests.architectures import tiny
from tests.batches import batch, check
from tests.models import assert_is_pca, learned, recorded

pytestmark = pytest.mark.usefixtures("no_gradients")


class Own(nn.Module):
    """`body` takes the model, its embedded tokens and their mask."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.embed, self.head = body, nn.Embedding(40, 6), nn.Identity()
        self.cell, self.gru = nn.GRUCell(6, 6), nn.GRU(6, 6, batch_first=True)
        self.linear, self.pairs = nn.Linear(6, 6), nn.Linear(12, 6)
        self.even = nn.Conv1d(6, 6, 4, padding="same")

    def forward(self, ids, attention_mask=None):
        real = torch.ones_like(ids) if attention_mask is None else attention_mask
        return self.head(self.body(self, self.embed(ids), real[..., None].bool()))


def stepped(model, x, real, order=iter):
    state, states = torch.zeros(len(x), 6), {}
    for step in order(range(x.shape[1])):
        state = states[step] = model.cell(x[:, step], state).where(real[:, step], state)
    return torch.stack([states[step] for step in sorted(states)], 1)


def packed(model, x, real):
    given = rnn.pack_padded_sequence(x, real.sum((1, 2)), True, enforce_sorted=False)
    return rnn.pad_packed_sequence(model.gru(given)[0], True, total_length=x.shape[1])[0]


def longest_first(model, x, real):
    return torch.stack([x[at] for at in real.sum((1, 2)).argsort(descending=True).tolist()])


BODIES = {
    "a cell in a loop": stepped,
    "a cell run backwards": lambda *given: stepped(*given, reversed),
    "a carried state": lambda *given: stepped(*given)[:, -1],
    "a GRU": lambda model, x, _: model.gru(x)[0],
    "a packed GRU": packed,
    "an even kernel": lambda model, x, real: model.even((x * real).mT).mT,
    "max pooling": lambda _, x, real: functional.max_pool1d(x.where(real, -9).mT, x.shape[1])[
        ..., 0
    ],
    "adaptive pooling": lambda _, x, real: functional.adaptive_max_pool1d(x.where(real, -9).mT, 1)[
        ..., 0
    ],
    "sliding means": lambda _, x, __: x.unfold(1, 2, 1).mean(-1),
    "differences": lambda _, x, __: x[:, 1:] - x[:, :-1],
    "a token shift": lambda _, x, __: functional.pad(x, (0, 0, 1, -1)) + x,
    "stacked frames": lambda model, x, _: model.pairs(x.reshape(len(x), -1, 12)),
    "pairs": lambda model, x, _: model.linear(x[:, :, None] + x[:, None]).flatten(1, 2),
    "samples sorted in Python": longest_first,
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_padded_batches_after_full_ones(body):
    model = Own(body)
    batches = [batch(lengths) for lengths in ([6] * 6, [4] * 6, [2, 6, 4, 2, 6, 4], [4, 2])]
    samples = [
        own[flags][None] for ids, real in batches for own, flags in zip(ids, real, strict=True)
    ]
    rows = recorded(model.head, lambda: [model(sample) for sample in samples])
    layer = es.Layer("head", axis=-1)
    assert_is_pca(learned(model, layer, lambda: [model(*given) for given in batches]), rows)


def test_a_cell_counts_each_step_and_another_layer_in_a_loop_is_refused():
    (ids, real), model = batch([3, 7, 5], left=True), Own(stepped)
    assert learned(model, "cell", lambda: model(ids, real), skip_first=1).count == 12
    model.body = lambda model, x, _: [model.linear(step) for step in x.unbind(1)]
    with pytest.raises(ValueError, match="'linear': it runs once for each position"):
        learned(model, "linear", lambda: model(ids, real))


def test_ones_own_mask_stands_for_the_padding_where_the_model_has_none():
    (ids, real), model = batch([3, 7, 5], left=True), Own(lambda _, x, __: x)
    with es.attach(model, "head", 2, skip_first=1) as tap, tap.masked(real):
        rows = model(ids)
    assert_is_pca(tap.result()["head"], rows[real.cumsum(1) > 1])


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.document, self.regions = tiny("bert"), tiny("bert"), nn.Linear(5, 8)

    def forward(self, input_ids, attention_mask, other_ids, other_mask, regions):
        self.query(input_ids, attention_mask)
        self.document(other_ids, other_mask)
        self.regions(regions)


def test_a_second_input_of_the_same_shape_never_takes_the_first_ones_mask():
    model, given = Towers(), (*batch([2, 1, 3], 6), *batch([6, 5, 4]))
    check(model, "document.encoder", lambda: model(*given, torch.randn(3, 6, 5)), given[3])
    assert learned(model, "regions", lambda: model(*given, torch.randn(3, 7, 5))).count == 21
    with pytest.raises(ValueError, match="'regions'"):
        learned(model, "regions", lambda: model(*given, torch.randn(3, 6, 5)))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.keys = nn.MultiheadAttention(6, 2, batch_first=True), nn.Identity()

    def forward(self, queries, context, key_padding_mask):
        context = self.keys(context)
        return self.attention(queries, context, context, key_padding_mask)[0]


def test_queries_do_not_take_their_keys_padding():
    model, real, (queries, context) = Attending(), batch([2, 5, 3])[1], torch.randn(2, 3, 7, 6)
    check(model, "attention", lambda: model(queries, context[:, :5], ~real), torch.ones(21) > 0)


def test_a_square_batch_goes_by_earlier_ones_or_is_refused():
    class TimeFirst(nn.Sequential):
        def forward(self, rows, key_padding_mask):
            return super().forward(rows)

    model, masks = TimeFirst(nn.Identity()), [batch([2, 1, size])[1] for size in (5, 3)]
    given = [(torch.randn(real.shape[1], 3, 6), ~real) for real in masks]
    rows = torch.cat([states[~padding.T] for states, padding in given])
    assert_is_pca(learned(model, "0", lambda: [model(*each) for each in given]), rows)
    with pytest.raises(ValueError, match="fits several inputs or axes"):
        learned(model, "0", lambda: model(*given[1]))


class Loose(nn.Sequential):
    def forward(self, rows, **_):
        return super().forward(rows)


@pytest.mark.parametrize(
    ("name", "form", "cause"),
    [
        ("attention_mask", torch.Tensor.numpy, "not a tensor"),
        ("attention_mask", lambda real: ~real[:, None, None], "seen or hidden"),
        ("attention_mask", lambda real: real.float().log(), "not ones for rows"),
        ("key_padding_mask", lambda real: (~real).float(), "must be flags"),
        ("mask", lambda real: real, "pass mask='mask'"),
        ("padding_mask", lambda real: ~real, "pass mask='padding_mask'"),
    ],
)
def test_a_mask_whose_meaning_is_unknown_is_refused(name, form, cause):
    model, real, rows = Loose(nn.Identity()), batch([2, 5, 3])[1], torch.randn(3, 5, 6)
    with pytest.raises(ValueError, match=f"^'0': .*{cause}"):
        learned(model, "0", lambda: model(rows, **{name: form(real)}))
    assert_is_pca(learned(model, "0", lambda: model(rows, **{name: real}), mask=name), rows[real])


def test_a_misspelt_mask_is_refused():
    model = Loose(nn.Identity())
    with pytest.raises(ValueError, match="mask='pda' is none of the model's arguments"):
        learned(model, "0", lambda: model(torch.ones(3, 2), pad=torch.ones(3)), mask="pda")
