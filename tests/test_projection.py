import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import eigenstream as es
from tests import truth
from tests.processes import until

ROWS = truth.decaying_rows(4096, 40)


def follow(layer, rows=ROWS):
    for batch in rows.split(128):
        layer(batch)
        layer.sync()
    return layer


def test_a_frozen_layer_encodes_reconstructs_and_whitens():
    subspace = es.PCA(4).fit(ROWS).subspace_
    codes = (truth.wide(ROWS) - truth.wide(subspace.mean)) @ truth.wide(subspace.components).T
    rebuilt = codes @ truth.wide(subspace.components) + truth.wide(subspace.mean)
    for mode, expected in {
        "encode": codes,
        "reconstruct": rebuilt,
        "whiten": codes / codes.std(0, ddof=1),
    }.items():
        layer = es.Projection(subspace, mode)
        with torch.autocast("cpu"):
            np.testing.assert_allclose(layer(ROWS), expected, atol=1e-4)
        assert not list(layer.parameters())
        assert layer(ROWS.bfloat16()).dtype == torch.bfloat16
    assert torch.autograd.gradcheck(layer, ROWS[:2].double().requires_grad_())


@pytest.mark.parametrize("options", [{}, {"method": "sketch"}, {"rule": "plain", "step": 1.0}])
def test_a_live_layer_follows_a_change(options):
    layer = follow(es.Projection.live(40, 3, half_life=512, **options))
    assert truth.excess(layer.basis, ROWS) < 0.05
    assert truth.excess(follow(layer, ROWS.roll(7, 1).repeat(2, 1)).basis, ROWS.roll(7, 1)) < 0.05
    np.testing.assert_allclose(layer.basis @ layer.basis.T, np.eye(3), atol=1e-5)


def test_a_batch_far_longer_than_the_half_life_counts_evenly():
    layer, rows = (
        es.Projection.live(40, 3, half_life=8),
        torch.cat([ROWS, 0.3 * ROWS[:500].roll(7, 1)]),
    )
    for _ in range(10):
        layer(rows)
        layer.sync()
    assert truth.excess(layer.basis, rows) < 1e-3


def test_live_whitening():
    layer = follow(es.Projection.live(40, 3, "whiten", half_life=4096)).eval()
    np.testing.assert_allclose(truth.covariance(layer(ROWS)), np.eye(3), atol=0.05)
    version = layer.sync()
    layer(ROWS)
    assert layer.sync() == version  # evaluation feeds nothing


@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_live_whitening_is_for_the_new_basis_at_every_sync(method):
    rows = truth.decaying_rows(9 * 512, 200)
    layer = es.Projection.live(200, 6, "whiten", method=method, half_life=1e12)
    for seen in range(512, len(rows) + 1, 512):
        layer.train()(rows[seen - 512 : seen])
        layer.sync()
        codes = layer.eval()(rows[:seen])
        np.testing.assert_allclose(truth.covariance(codes), np.eye(6), atol=0.02)


def test_through_a_server(served):
    layers = [es.Projection.live(40, 3, half_life=1e6, server=served[1], job="j") for _ in range(2)]
    halves = ROWS[:2048], 2 * ROWS[2048:].roll(7, 1)
    for layer, half in zip(layers, halves, strict=True):
        follow(layer, half)
    for layer in layers:
        until(lambda: layer.sync() and truth.excess(layer.basis, torch.cat(halves)) < 1e-3)  # noqa: B023
        layer.close()


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_basis_never_moves_between_a_forward_and_its_backward(reentrant):
    model = nn.Sequential(nn.Linear(40, 40), layer := es.Projection.live(40, 3), nn.Linear(3, 1))
    still, rows = copy.deepcopy(model).eval(), ROWS[:128].clone().requires_grad_()
    loss = (
        (model(rows) if reentrant is None else checkpoint(model, rows, use_reentrant=reentrant))
        .square()
        .sum()
    )
    assert layer.sync() == 0
    loss.backward()
    still(rows).square().sum().backward()
    assert torch.equal(model[0].weight.grad, still[0].weight.grad)
    assert layer.sync() == 1
    layer(rows)  # a forward whose backward never comes
    assert layer.sync() == 2


def test_a_stored_code_is_decoded_with_the_version_that_made_it():
    layer, saved = follow(es.Projection.live(40, 3, "reconstruct")), io.BytesIO()
    expected = layer(ROWS[:5])
    torch.save(layer.encode(ROWS[:5]), saved)
    follow(layer, ROWS.roll(7, 1))
    code = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    assert (code.version, int(layer.version)) == (32, 64)
    assert torch.equal(layer.decode(code), expected)


def test_a_pickled_live_layer_goes_on_like_its_original():
    twin = pickle.loads(pickle.dumps(layer := follow(es.Projection.live(40, 3))))
    assert torch.equal(follow(twin, ROWS.roll(7, 1)).basis, follow(layer, ROWS.roll(7, 1)).basis)


def test_training_goes_on_from_a_loaded_basis():
    trained, loaded = follow(es.Projection.live(40, 3)), es.Projection.live(40, 3)
    loaded.load_state_dict(trained.state_dict())
    assert (follow(loaded, ROWS[:128]).basis - trained.basis).norm() < 0.5
