"""Each size and type takes its own route through the products. All must give the same answer."""

import threading

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import eigenstream as es
from eigenstream.core.linalg.decompose import cholesky_qr, descending_eigh, iterated_eigh
from eigenstream.core.linalg.moments import moment_sums
from eigenstream.core.linalg.threads import THREADED
from eigenstream.core.subspace import covariance
from tests import truth


@pytest.fixture(params=[1, 2], autouse=True)
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("count", "width"), [(37, 5), (9001, 60), (1301, 310), (2111, 1030)])
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize(
    ("given", "products", "tolerance"),
    [
        (torch.bfloat16, torch.float32, 1e-5),
        (torch.float32, torch.float32, 1e-5),
        (torch.float32, torch.float64, 1e-13),
    ],
)
def test_scatter(count, width, large, by_column, given, products, tolerance, monkeypatch):
    monkeypatch.setitem(THREADED, products, 0 if large else np.inf)
    rows, shift = (normal(count, width + 1) + 50).to(given)[:, 1:], torch.full((width,), 49.5)
    total, found = moment_sums(rows.T.contiguous().T if by_column else rows, shift.to(products))
    true = truth.wide(rows) - 49.5
    np.testing.assert_allclose(total, true.sum(0), atol=count * tolerance, rtol=0)
    np.testing.assert_allclose(found, true.T @ true, atol=count * tolerance, rtol=0)


def test_fits_side_by_side_leave_every_thread_count_as_it_was():
    def counts():
        pools = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        return torch.get_num_threads(), pools

    rows, fitted = truth.decaying_rows(9000, 256), []
    es.PCA(4, method="exact").fit(rows)
    before = counts()
    threads = [
        threading.Thread(target=lambda: fitted.append(es.PCA(4, method="exact").fit(rows)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts() == before
    assert [truth.excess(pca.components_, rows) < 1e-9 for pca in fitted] == [True] * 4


@pytest.mark.parametrize("values", [1 / np.arange(1.0, 1537), np.r_[np.ones(70), np.zeros(1466)]])
def test_a_partial_eigensolve(values):
    mirror = normal(1536).double()
    turn = torch.eye(1536) - 2 * mirror.outer(mirror) / (mirror @ mirror)
    matrix = turn * torch.from_numpy(values) @ turn
    found, vectors = descending_eigh(matrix, 40)
    np.testing.assert_allclose(found, values[:40], atol=1e-14)
    np.testing.assert_allclose(vectors @ matrix, found[:, None] * vectors, atol=1e-13)
    assert (vectors @ vectors.T - torch.eye(40)).norm() < 1e-13


@pytest.mark.parametrize("overlap", [0, 0.3, 1e6])
def test_straightened_rows_keep_their_order(overlap):
    rows = normal(6, 200).double() * torch.logspace(0, -10, 6)[:, None]
    rows[1] += overlap * rows[0] * 1e-2
    found, true = cholesky_qr(rows), np.linalg.qr(rows.numpy().T).Q.T
    np.testing.assert_allclose(np.abs(found.numpy() @ true.T), np.eye(6), atol=1e-8)
    assert (found @ found.T - torch.eye(6)).norm() < 1e-14


@pytest.mark.parametrize("count", [1100, 3999, 20_011])
def test_a_sketch_of_short_or_long_rows(count):
    rows = truth.decaying_rows(count, 500)
    pca = es.PCA(20).fit(rows)
    assert pca.n_samples_seen_ == count
    assert truth.excess(pca.components_, rows) < 1e-4
    along = truth.variances_along(pca.components_, rows)
    np.testing.assert_allclose(pca.explained_variance_, along, rtol=1e-5)
    np.testing.assert_allclose(pca.mean_, truth.wide(rows).mean(0), atol=1e-6)


@pytest.mark.parametrize("offset", [0, 1000])
def test_batches_of_any_length_get_their_own_codes(offset):
    rows = truth.decaying_rows(9000, 300) + offset
    pca = es.PCA(30).fit(rows)
    true = (truth.wide(rows) - truth.wide(pca.mean_)) @ truth.wide(pca.components_).T
    for count in (0, 1, 17, 255, 1025, 4097, 8999):
        np.testing.assert_allclose(pca.transform(rows[:count]), true[:count], atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_outputs(dtype, tolerance, order):
    rows = truth.decaying_rows(30_011, 300).numpy().astype(dtype, order=order)
    pca = es.PCA(60).fit(rows[:2000])
    basis, mean = truth.wide(pca.components_), truth.wide(pca.mean_)
    codes = pca.transform(rows)
    assert np.abs(codes - (rows - mean) @ basis.T).max() < tolerance
    assert np.abs(pca.inverse_transform(codes) - (codes @ basis + mean)).max() < tolerance


@pytest.mark.parametrize(("penalty", "tolerance"), [(1e-6, 1e-8), (1.0, 1e-12)])
def test_a_head_of_fewer_rows_than_features(penalty, tolerance):
    """The weaker penalty leaves a condition number of 1e8."""
    features = truth.spectrum_rows(90, np.logspace(0, -6, 400)).numpy() + 2
    features[5] = features[6]
    targets = normal(90, 3).double().numpy()
    found = es.MemoryRegressor(ridge=penalty).fit(features, targets)
    weight, bias = truth.ridge(features, targets, penalty)
    assert found.excited_rank_ == 88
    assert np.linalg.norm(found.coef_ - weight) < tolerance * np.linalg.norm(weight)
    np.testing.assert_allclose(found.intercept_, bias, rtol=1e-7)


def test_a_share_of_ill_conditioned_rows_has_exact_variances():
    rows = truth.spectrum_rows(5000, np.logspace(0, -9, 90)).float()
    for share in (0.999, 1 - 1e-7):
        pca = es.PCA(share).fit(rows)
        true = truth.pca(rows, pca.n_components_)[0]
        np.testing.assert_allclose(pca.explained_variance_, true, rtol=1e-4)


@pytest.mark.parametrize("count", [600, 9001])
def test_scatter_in_bfloat16_panels(count):
    rows = normal(count, 300) @ normal(300, 300) / 17 + 50
    total, found = moment_sums(rows, torch.full((300,), 50.0), rough=True)
    true = truth.wide(rows) - 50
    np.testing.assert_allclose(total, true.sum(0), atol=count * 1e-5, rtol=0)
    np.testing.assert_allclose(found, true.T @ true, atol=count * 6e-3, rtol=0)
    assert torch.equal(found, found.T)


def test_bfloat16_panels_do_not_round_a_repeated_value_one_way():
    rows = torch.eye(300)[torch.arange(9000) % 300] * 0.3
    found = moment_sums(rows, torch.zeros(300), rough=True)[1]
    np.testing.assert_allclose(found, truth.wide(rows).T @ truth.wide(rows), rtol=1e-5)


@pytest.mark.parametrize(("giant", "rough"), [(1, True), (1e3, False)])
def test_bfloat16_sums_a_covariance_only_where_it_resolves_the_rank(giant, rough, monkeypatch):
    monkeypatch.setattr(covariance, "fast_bfloat16", lambda _: True)
    monkeypatch.setattr(covariance, "_BFLOAT16_WIDTH", 0)
    rows = truth.spectrum_rows(40_000, np.r_[giant, 1 / np.arange(2, 201)]).float() + 3
    rows[::256] += 0.5  # as first tokens do
    pca = es.PCA(48).fit(rows)
    error = np.abs(truth.wide(pca.explained_variance_) / truth.pca(rows, 48)[0] - 1).max()
    assert 1e-5 < error < 1e-3 if rough else error < 1e-4
    assert truth.excess(pca.components_, rows) < 1e-5


@pytest.mark.parametrize("spectrum", ["falling", "steep", "short", "flat", "quiet channels"])
def test_subspace_iteration_on_a_wide_covariance(spectrum):
    values = {"steep": np.geomspace(1, 1e-200, 1536), "short": np.r_[np.ones(70), np.zeros(1466)]}
    values["flat"] = np.arange(1.0, 1537) ** -0.2
    values = torch.from_numpy(values.get(spectrum, 1 / np.arange(1.0, 1537)))
    turn = torch.linalg.qr(normal(1536, 1536)).Q.double()
    matrix = turn * values @ turn.T
    if spectrum == "quiet channels":  # which share one direction, and nothing with the others
        matrix[768:], matrix[:, 768:] = 0, 0
        matrix[768:, 768:] = 1e-4
    found, vectors = iterated_eigh(matrix, 80)
    true = np.linalg.eigvalsh(matrix)[::-1]
    np.testing.assert_allclose((vectors @ matrix @ vectors.T), found.diag(), atol=1e-7)
    assert (vectors @ vectors.T - torch.eye(80)).norm() < 1e-12
    assert true[:80].sum() - found.sum() < 3e-4 * abs(true[80:].sum()) + 1e-12
