"""`es.probe` on CUDA: its answers, and how often a forward waits. On a card every count is zero."""

import pytest
import torch
from torch import nn

import eigenstream as es
from tests import truth
from tests.probing import RIDGE, assert_is_ridge, pooled
from tests.standin import counts

BATCH, LENGTH, WIDTH, DEPTH, FORWARDS, WARM_UP = 600, 6, 8, 3, 4, 2  # enough rows to be summed


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Identity() for _ in range(DEPTH))

    def forward(self, rows, attention_mask):
        for layer in self.layers:
            rows = layer(rows)


def inputs():
    """Rows with NaN in their padding, and the flags of the real ones."""
    rows = truth.decaying_rows(FORWARDS * BATCH * LENGTH, WIDTH).view(-1, LENGTH, WIDTH).bfloat16()
    real = torch.arange(LENGTH) < torch.randint(2, LENGTH, (len(rows), 1))
    return rows.masked_fill(~real[..., None], torch.nan), real


def steady(rows, real, labels, **options):
    """The probes, and each warm forward's waits."""
    model, parts = Stack(), (x.split(BATCH) for x in (rows.cuda(), real.long().cuda(), labels))
    with es.probe(model, "layers.*", ridge=RIDGE, **options) as probes:
        for index, (batch, mask, own) in enumerate(zip(*parts, strict=True)):
            if index == WARM_UP:
                counts.reset()
            with probes.targets(own):
                model(batch, mask)
    return probes, counts.total("wait") / (FORWARDS - WARM_UP)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_token_labels_take_one_wait_and_one_more_from_the_device(device):
    rows, real = inputs()
    rows[0, 0, 0], labels = torch.inf, torch.randint(3, real.shape)
    probes, waits = steady(rows, real, labels.to(device))
    assert waits <= 1 + (device == "cuda"), counts.by_line("wait")
    assert set(probes.dropped.values()) == {1}
    assert_is_ridge(probes.result()["layers.2"], rows[real][1:], labels[real][1:])


@pytest.mark.parametrize("pool", ["mean", "last"])
def test_pooling_through_a_subspace_takes_one_wait(pool, tf32):
    rows, real = inputs()
    basis, targets = (
        es.PCA(3).fit(rows[real].float()).subspace_,
        torch.randn(len(rows), 2, dtype=torch.float64),
    )
    bases = {f"layers.{n}": basis for n in range(DEPTH)}
    probes, waits = steady(rows, real, targets, pool=pool, subspace=bases)
    assert waits <= 1, counts.by_line("wait")
    features = pooled([own[flags].double() for own, flags in zip(rows, real, strict=True)], pool)
    assert_is_ridge(probes.result()["layers.2"], basis.transform(features), targets)


def test_a_forward_on_another_stream_reaches_a_server(cuda_server):
    rows, real = inputs()
    labels = torch.randint(3, real.shape)
    with torch.cuda.stream(torch.cuda.Stream()):
        probes, _ = steady(rows, real, labels.cuda(), server=cuda_server, job="probes")
    assert_is_ridge(probes.result()["layers.0"], rows[real], labels[real])
