"""`attach` and `apply` on a model that runs on CUDA."""

from io import BytesIO

import numpy as np
import pytest
import torch
from torch import nn

import eigenstream as es
from tests import truth
from tests.cuda.moves import MOVES
from tests.models import Masked

ROWS = truth.decaying_rows(8192, 300)


@pytest.fixture(params=["alone", "with a server"])
def where(request):
    if request.param == "alone":
        return {}
    return {"server": request.getfixturevalue("cuda_server"), "job": "job"}


def assert_is_pca(found, rows):
    assert found.count == len(rows)
    assert truth.excess(found.components, rows) < 1e-3
    np.testing.assert_allclose(found.explained_variance, truth.pca(rows, 4)[0], rtol=0.02)
    np.testing.assert_allclose(found.mean, truth.wide(rows).mean(0), atol=1e-4)


def test_masks_on_a_model_spread_over_devices(launches):
    layers, keep = nn.ModuleList([nn.Identity(), nn.Identity()]), torch.arange(8192) % 3 > 0
    with es.attach(layers, "*", 4) as tap, tap.masked(keep):
        layers[1](layers[0](ROWS.where(keep[:, None], torch.nan).cuda()).cpu())
    for found in tap.result().values():
        assert found.count == keep.sum()
        assert truth.excess(found.components, ROWS[keep]) < 5e-4
    launches.include("centre_kernel")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_padding_first_tokens_and_non_finite_rows_are_left_out(dtype, where, launches):
    model, rows = Masked(), ROWS.to(dtype, copy=True).view(128, 64, 300)
    mask = torch.arange(64) < torch.randint(32, 65, (128, 1))
    rows[~mask], rows[:, 0], rows[100, 5, 7] = torch.nan, 1000, torch.inf
    with es.attach(model, "layer", 4, skip_first=1, **where) as tap, torch.inference_mode():
        for batch in torch.arange(128).split([40, 1, 47, 40]):
            model(rows[batch].cuda(), attention_mask=mask[batch].long().cuda())
    mask[:, 0] = mask[100, 5] = False
    assert tap.dropped == {"layer": 1}
    assert_is_pca(tap.result()["layer"], rows[mask])
    launches.include("centre_kernel")


def test_each_head_has_its_own_subspace(where, launches):
    model, heads = (
        Masked(),
        [truth.decaying_rows(4096, width)[:, :150] for width in (150, 151, 152)],
    )
    with es.attach(model, es.Layer("layer", head_width=150), 4, **where) as tap:
        for batch in torch.cat(heads, 1).split(1024):
            model(batch.cuda())
    result = tap.result()
    for head, rows in enumerate(heads):
        assert_is_pca(result[f"layer.{head}"], rows)
    launches.include("centre_kernel")


def test_a_model_in_training_under_autocast(launches):
    model, seen = nn.Sequential(nn.Linear(300, 200), nn.Linear(200, 1)).cuda(), []
    model[0].register_forward_hook(lambda *call: seen.append(call[-1].detach().cpu()))
    with es.attach(model, "0", 4) as tap, torch.autocast("cuda", torch.bfloat16):
        for batch in ROWS.split(2048):
            model(batch.cuda()).sum().backward()
    assert seen[0].dtype == torch.bfloat16
    assert_is_pca(tap.result()["0"], torch.cat(seen))
    launches.include("centre_kernel")


@pytest.mark.parametrize("method", ["sketch", "exact"])
def test_a_saved_state_goes_on(method, where):
    model, file = Masked(), BytesIO()
    with es.attach(model, "layer", 4, method=method, **where) as tap:
        model(ROWS[:4096].cuda())
    torch.save(tap.state_dict(), file)
    with es.attach(model, "layer", 4, method=method, **where) as tap:
        tap.load_state_dict(torch.load(BytesIO(file.getvalue()), weights_only=True))
        for batch in ROWS[4096:].split([10, 4086]):
            model(batch.cuda())
    assert_is_pca(tap.result()["layer"], ROWS)


@pytest.mark.parametrize(("before", "after"), MOVES)
@pytest.mark.parametrize("method", ["sketch", "exact"])
def test_a_model_may_change_device(before, after, method):
    """Each device has a large batch, and a small one that is only held."""
    model, batches = Masked(), ROWS.split([4086, 10, 10, 4086])
    with es.attach(model, "layer", 4, method=method) as tap:
        for batch, device in zip(batches, [before, before, after, after], strict=True):
            model(batch.to(device))
    assert_is_pca(tap.result()["layer"], ROWS)


@pytest.mark.usefixtures("tf32")
def test_tf32_does_not_reach_a_sketch(where, launches):
    variances = np.r_[np.logspace(8, 0, 24), np.logspace(0, -1, 104)]
    model, rows = Masked(), truth.spectrum_rows(8192, variances).float()
    with es.attach(model, "layer", 24, method="sketch", **where) as tap:
        for batch in rows.split([4096, 4086, 10]):
            model(batch.cuda())
    found = tap.result()["layer"]
    assert truth.excess(found.components, rows) < 2e-3
    assert (truth.wide(found.explained_variance) < 1.001 * truth.pca(rows, 24)[0]).all()
    assert torch.get_float32_matmul_precision() == "high"
    launches.include("centre_kernel")


@pytest.mark.usefixtures("tf32")
def test_tf32_does_not_reach_a_covariance(where):
    model, rows = Masked(), ROWS[:1000, :100]
    with es.attach(model, "layer", 4, **where) as tap:
        for batch in rows.split([990, 10]):
            model(batch.cuda())
    assert truth.distance(tap.result()["layer"].components, truth.pca(rows, 4)[1]) < 5e-6


def test_apply():
    model, rows = Masked(), ROWS[:1024, :100].reshape(16, 64, 100)
    with es.attach(model, "layer", 4, skip_first=1) as tap:
        model(rows.cuda())
    with es.apply(model, tap.result(), skip_first=1):
        rebuilt = model(rows.cuda()).cpu()
    later = truth.wide(rows[:, 1:].flatten(0, 1))
    basis, mean = truth.pca(later, 4)[1], later.mean(0)
    expected = (later - mean) @ basis.T @ basis + mean
    np.testing.assert_allclose(rebuilt[:, 1:].flatten(0, 1), expected, atol=1e-4)
    assert torch.equal(rebuilt[:, 0], rows[:, 0])
