"""The interfaces on CUDA tensors, against float64. `make gpu-check` runs these."""

import numpy as np
import pytest
import torch
from torch import nn

import eigenstream as es
from tests import truth
from tests.processes import hosted, until

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("method", ["sketch", "exact"])
def test_pca(dtype, method):
    rows = truth.decaying_rows(20_001, 333).to(dtype)
    pca = es.PCA(9, method=method).fit(rows.cuda())
    assert pca.transform(rows.cuda()).is_cuda
    assert truth.excess(pca.components_.cpu(), rows) < 5e-4


def test_ill_conditioned_rows_under_tf32():
    rows = truth.spectrum_rows(16384, np.r_[np.logspace(8, 0, 24), np.logspace(0, -1, 104)]).float()
    torch.set_float32_matmul_precision("high")
    try:
        pca = es.PCA(24, method="sketch").partial_fit(rows.cuda())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert truth.excess(pca.components_.cpu(), rows) < 1e-3
    assert (truth.wide(pca.explained_variance_.cpu()) < 1.001 * truth.pca(rows, 24)[0]).all()


def test_attach_masks_on_a_model_spread_over_devices():
    rows, layers = truth.decaying_rows(8192, 300), nn.ModuleList([nn.Identity(), nn.Identity()])
    keep = torch.arange(8192) % 3 > 0
    with es.attach(layers, "*", 4) as tap, tap.masked(keep):
        layers[1](layers[0](rows.where(keep[:, None], torch.nan).cuda()).cpu())
    for found in tap.result().values():
        assert found.count == keep.sum()
        assert truth.excess(found.components, rows[keep]) < 5e-4


def test_a_live_basis_and_a_head_on_a_cuda_server():
    rows, (features, labels) = truth.decaying_rows(4096, 300), truth.blobs(3000, 70, 5)
    with hosted(device=torch.device("cuda")) as (_, address):
        layer = es.Projection.live(300, 4, half_life=1e9, server=address, job="basis").cuda()
        layer(rows.cuda())
        until(lambda: layer.sync() and truth.excess(layer.basis.cpu(), rows) < 1e-3)
        layer.close()
        head = nn.Linear(70, 5).cuda()
        with es.MemoryCorrection(
            head, loss="squared", ridge=1.0, server=address, job="head"
        ) as correction:
            head(torch.tensor(features).cuda())
            correction.step(torch.tensor(labels).cuda())
            correction.flush()
    np.testing.assert_allclose(
        head.weight.detach().cpu(), truth.ridge(features, np.eye(5)[labels], 1)[0], atol=1e-6
    )
