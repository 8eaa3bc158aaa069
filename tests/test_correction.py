import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import eigenstream as es
from eigenstream.core.heads.adapter import best_adapter
from eigenstream.core.heads.excitation import Excitation
from eigenstream.core.heads.result import Head
from tests import truth
from tests.processes import status_of

FEATURES, LABELS = map(torch.from_numpy, truth.blobs(6000, 24, classes=5))
SHUFFLED = torch.randperm(6000, generator=torch.Generator().manual_seed(0))
POOLED = es.MemoryClassifier().fit(FEATURES, LABELS).score(FEATURES.numpy(), LABELS)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def train(model, order, correction=None, rate=1e-2, targets=LABELS, **step):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for rows in order.split(50):
        optimiser.zero_grad()
        loss = mse_loss if targets.is_floating_point() else cross_entropy
        loss(model(FEATURES[rows]), targets[rows]).backward()
        optimiser.step()
        if correction:
            correction.step(targets[rows], **{name: value[rows] for name, value in step.items()})
    return float((model(FEATURES).argmax(1) == LABELS).float().mean())


@pytest.mark.parametrize("rate", [1e-4, 1e-2, 1.0])
def test_no_learning_rate_makes_it_forget_or_fall_behind(rate):
    def accuracy(order, corrected):
        head = nn.Linear(24, 5)
        return train(head, order, es.MemoryCorrection(head) if corrected else None, rate)

    assert accuracy(torch.arange(6000), corrected=False) < POOLED - 0.2
    assert accuracy(torch.arange(6000), corrected=True) > POOLED - 0.01
    assert accuracy(SHUFFLED, corrected=True) >= accuracy(SHUFFLED, corrected=False)


def test_regression_reaches_ridge_and_leaves_unexcited_weights_alone():
    head, targets = nn.Linear(26, 2), FEATURES[:, :2] * FEATURES[:, 2:4]
    model, before = nn.Sequential(nn.ZeroPad1d((0, 2)), head), head.weight[:, 24:].clone()
    with es.MemoryCorrection(head, ridge=3.0, gain=0.5) as correction:
        train(model, SHUFFLED, correction, targets=targets)
        correction.flush()
    weight, bias = truth.ridge(FEATURES, targets, 3.0)
    np.testing.assert_allclose(head.weight[:, :24].detach(), weight, atol=1e-6)
    np.testing.assert_allclose(head.bias.detach(), bias, atol=1e-6)
    torch.testing.assert_close(head.weight[:, 24:], before)
    assert not head._forward_pre_hooks


def test_workers_with_other_classes_share_one_head_through_a_server(served):
    hub, address = served
    heads = [nn.Linear(24, 5) for _ in range(2)]
    options = {"loss": "squared", "ridge": 1.0, "server": address, "job": "probe"}
    corrections = [es.MemoryCorrection(head, **options) for head in heads]
    for head, correction, rows in zip(heads, corrections, torch.arange(6000).chunk(2), strict=True):
        train(head, rows, correction)
        correction.flush()
    corrections[0].flush()
    for head in heads:
        expected = truth.ridge(FEATURES, np.eye(5)[LABELS], 1.0)[0]
        np.testing.assert_allclose(head.weight.detach(), expected, atol=1e-6)
    assert status_of(hub).jobs[0].streams[0].excited_rank == 24
    for correction in corrections:
        correction.close()


def test_a_worker_whose_labels_were_all_ignored_still_gets_the_pooled_head(served):
    heads, options = [nn.Linear(24, 5) for _ in range(2)], {"server": served[1], "job": "j"}
    busy, idle = (es.MemoryCorrection(head, loss="squared", ridge=1.0, **options) for head in heads)
    heads[1](FEATURES[:4])
    idle.step(torch.full((4,), -100))
    for rows in SHUFFLED.chunk(2):
        train(heads[0], rows, busy)
        busy.flush()
        idle.flush()
    expected = truth.ridge(FEATURES, np.eye(5)[LABELS], 1.0)[0]
    np.testing.assert_allclose(heads[1].weight.detach(), expected, atol=1e-6)


def test_a_server_refuses_another_backbone(served):
    def feed():
        backbone, head = nn.Linear(24, 8).requires_grad_(False), nn.Linear(8, 5)
        with es.MemoryCorrection(head, backbone=backbone, server=served[1], job="j") as correction:
            train(nn.Sequential(backbone, head), SHUFFLED[:100], correction)
            correction.flush()

    feed()
    with pytest.raises(es.EigenstreamError, match="already has source"):
        feed()


class Adapted(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.base = nn.Linear(24, 5).requires_grad_(False)
        self.down, self.up = nn.Linear(24, rank, bias=False), nn.Linear(rank, 5, bias=False)

    def forward(self, rows):
        return self.base(rows) + 2 * self.up(self.down(rows))


def test_an_adapter_finds_a_low_rank_change_to_a_frozen_layer():
    model, change = Adapted(2), torch.randn(5, 2) @ torch.randn(2, 24)
    frozen, targets = model.base.weight.clone(), model.base(FEATURES) + FEATURES @ change.T
    correction = es.MemoryCorrection(model.base, adapter=(model.down, model.up), scale=2)
    train(model, torch.arange(6000), correction, targets=targets)
    torch.testing.assert_close(2 * model.up.weight @ model.down.weight, change, atol=1e-3, rtol=0)
    assert torch.equal(model.base.weight, frozen)


def test_an_adapter_does_not_forget_classes():
    model = Adapted(4)
    correction = es.MemoryCorrection(model.base, adapter=(model.down, model.up), scale=2)
    unbiased = es.MemoryClassifier(fit_intercept=False).fit(FEATURES, LABELS)  # the bias is frozen
    best = unbiased.score(FEATURES.numpy(), LABELS)
    assert train(model, torch.arange(6000), correction) > best - 0.01


@pytest.mark.parametrize("rank", [2, 7])
def test_an_adapter_follows_a_head_that_moves_to_the_best_change_of_its_rank(rank):
    def normal(*shape):
        return torch.randn(*shape, dtype=torch.float64)

    excitation = Excitation(torch.linalg.qr(normal(24, 20)).Q.T, normal(20).exp())
    weight, bias, mean = normal(5, 24), normal(5), normal(24)
    adapt = partial(best_adapter, weight, bias, excitation=excitation, rank=rank, logits=False)
    adapter, moved = adapt(Head(normal(5, 24), bias, mean)), Head(normal(5, 24), normal(5), mean)
    for _ in range(100):
        adapter = adapt(moved, earlier=adapter)
    best = adapt(moved)
    torch.testing.assert_close(adapter.up @ adapter.down, best.up @ best.down)


def test_a_training_backbone_is_refused_unless_tracked():
    model = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 5))
    alone = train(copy.deepcopy(model), SHUFFLED, rate=1e-3)
    with (
        pytest.raises(ValueError, match="backbone is changing"),
        es.MemoryCorrection(model[2]) as fixed,
    ):
        train(model, SHUFFLED, fixed, 1e-3)
    assert train(model, SHUFFLED, es.MemoryCorrection(model[2], half_life=1000), 1e-3) > alone


def test_refresh_follows_a_backbone_with_the_selected_samples():
    backbone, head = nn.Linear(24, 24), nn.Linear(24, 5)
    targets = FEATURES @ torch.randn(24, 5)
    correction = es.MemoryCorrection(head, memory="selected", backbone=backbone, refresh=4)
    model = nn.Sequential(backbone, head)
    train(model, SHUFFLED, correction, targets=targets, inputs=FEATURES)
    torch.testing.assert_close(model(FEATURES), targets, atol=0.02, rtol=0)


@pytest.mark.parametrize("gain", [0, 2, -1])
def test_a_gain_outside_the_stable_range(gain):
    with pytest.raises(ValueError, match="gain must lie between 0 and 2"):
        es.MemoryCorrection(nn.Linear(2, 2), gain=gain)


def test_bad_targets_change_nothing_and_ignored_ones_are_skipped():
    head = nn.Linear(24, 5)
    correction = es.MemoryCorrection(head)
    head(FEATURES[:10])
    for targets, message in [(LABELS[:9], "10 rows but 9"), (LABELS[:10] + 5, "5 outputs")]:
        with pytest.raises(ValueError, match=message):
            correction.step(targets)
    correction.step(torch.tensor([-100, -100, *range(4), *range(4)]))
    assert correction.result()["data"].count == 8


def test_a_gradient_that_overflows_leaves_the_layer_alone_and_is_reported():
    head = nn.Linear(24, 5)
    correction = es.MemoryCorrection(head, ridge=1.0)
    head(FEATURES[SHUFFLED] * 1e-3)
    correction.step(LABELS[SHUFFLED])
    correction.flush()
    before = correction.result()["data"].weight
    head(FEATURES[SHUFFLED[:256]].sign() * 3e38)
    correction.step(LABELS[SHUFFLED[:256]])
    torch.testing.assert_close(head.weight.double(), before, rtol=0, atol=0.1 * before.abs().max())
    with pytest.raises(ArithmeticError, match="overflowed"):
        correction.flush()
