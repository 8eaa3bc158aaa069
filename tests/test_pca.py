import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg.lapack import dgejsv
from sklearn import decomposition
from sklearn.utils.estimator_checks import check_estimator

import eigenstream as es
from tests import truth
from tests.processes import call


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("options", [{}, {"n_components": 1, "method": "sketch", "whiten": True}])
def test_check_estimator(options):
    check_estimator(es.PCA(**options))


@pytest.mark.parametrize("count", [30, 5000])
@pytest.mark.parametrize("whiten", [False, True])
def test_float64_matches_scikit_learn(count, whiten):
    rows = truth.spectrum_rows(count, 1 / np.arange(1, 301)).numpy() + 5
    ours = es.PCA(6, method="exact", whiten=whiten).fit(rows)
    theirs = decomposition.PCA(6, svd_solver="full", whiten=whiten).fit(rows)
    for name in vars(theirs):
        if name.endswith("_") and not name.startswith("_"):
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-11, 1e-12)
    codes = ours.transform(rows)
    np.testing.assert_allclose(codes, theirs.transform(rows), atol=1e-10)
    np.testing.assert_allclose(ours.inverse_transform(codes), theirs.inverse_transform(codes))
    assert np.linalg.norm(ours.components_ @ ours.components_.T - np.eye(6)) < 1e-13


@pytest.mark.parametrize("center", [True, False])
def test_sketch_variances_are_those_along_its_components(center):
    rows = truth.decaying_rows(20_001, 400).numpy()
    pca = es.PCA(16, center=center).fit(rows)
    along = np.diag(pca.components_ @ truth.covariance(rows, center) @ pca.components_.T)
    np.testing.assert_allclose(pca.explained_variance_, along, rtol=1e-5)
    assert truth.excess(pca.components_, rows, center) < 5e-4
    assert np.linalg.norm(truth.wide(pca.components_) @ pca.components_.T - np.eye(16)) < 1e-5
    assert pca.partial_fit(rows[:5]).n_samples_seen_ == 20_006
    np.testing.assert_allclose(pca.explained_variance_, along, rtol=5e-3)


def test_tensors_in_give_tensors_out_with_their_leading_axes():
    rows = truth.decaying_rows(600, 20).view(6, 100, 20)
    pca = es.PCA(3).fit(rows)
    assert isinstance(pca.components_, torch.Tensor)
    assert pca.inverse_transform(pca.transform(rows)).shape == rows.shape
    np.testing.assert_array_equal(pca.transform(rows.numpy()), pca.transform(rows))


def test_share_of_variance():
    rows = truth.decaying_rows(3000, 60)
    values = truth.pca(rows, 60)[0]
    needed = int(np.searchsorted(values.cumsum() / values.sum(), 0.9)) + 1
    assert es.PCA(0.9).fit(rows).n_components_ == needed
    assert es.PCA(0.9, max_components=3).fit(rows).n_components_ == 3


@pytest.mark.parametrize("method", ["sketch", "exact"])
def test_arrays_in_any_layout(method):
    rows = truth.decaying_rows(3000, 60).numpy()
    frozen = rows.copy()
    frozen.flags.writeable = False
    layouts = [np.asfortranarray(rows), rows.astype(">f4"), rows[::-1].copy()[::-1], frozen]
    expected = es.PCA(3, method=method).fit_transform(rows)
    for given in [*layouts, pd.DataFrame(rows)]:
        np.testing.assert_allclose(
            es.PCA(3, method=method).fit_transform(given), expected, atol=1e-4
        )


def test_data_frames_keep_their_names():
    frame = pd.DataFrame(truth.decaying_rows(50, 3).numpy(), columns=["a", "b", "c"])
    pca = es.PCA(2).set_output(transform="pandas").fit(frame)
    assert list(pca.transform(frame).columns) == ["pca0", "pca1"]
    with pytest.raises(ValueError, match="feature names"):
        pca.transform(frame[["b", "a", "c"]])


@pytest.mark.parametrize(
    ("options", "width", "message"),
    [
        ({"n_components": 9}, 8, "rank 9 is above the rows' width of 8"),
        ({"n_components": 1.5}, 8, "between 0 and 1"),
        ({"n_components": 2, "method": "fast"}, 8, "method must be one of"),
        ({"n_components": 2, "method": "exact"}, 20_000, "above the limit of 16,384"),
    ],
)
def test_bad_settings(options, width, message):
    with pytest.raises(ValueError, match=message):
        es.PCA(**options).fit(np.ones((3, width)))


def dated_table(count, width, unit, rank=None):
    """Rotated columns of unit scale, and among them a year of Unix times that one follows."""
    rows = truth.spectrum_rows(count, 1 / np.arange(1, width + 1) ** 1.5).numpy() + 1
    year = np.sort(np.random.default_rng(0).random(count))
    rows[:, 0] += year
    if rank:
        rows = rows[:, :rank] @ np.random.default_rng(1).standard_normal((rank, width))
    rows[:, width // 2] = np.round((1.7e9 + 3e7 * year) * unit)
    return rows


def jacobi_variances(rows, center=True):
    """By LAPACK's one-sided Jacobi SVD, whose accuracy does not depend on the columns' scales."""
    rows = rows.astype(np.longdouble)
    centred = (rows - center * rows.mean(0)).astype(np.float64)
    tall = centred if len(rows) >= rows.shape[1] else centred.T
    values, _, _, scale, *_ = dgejsv(tall, joba=2, jobu=3, jobv=3)
    return (values * scale[0] / scale[1]) ** 2 / (len(rows) - center)


def fitted_both_ways(rows, rank, **options):
    streamed = es.PCA(rank, whiten=True, **options)
    for batch in np.array_split(rows, 5):
        streamed.partial_fit(batch)
    return es.PCA(rank, whiten=True, **options).fit(rows), streamed


def assert_resolves(subspace, rows, rank, tolerance, center=True):
    assert subspace.rank == rank
    expected = jacobi_variances(rows, center)[:rank]
    np.testing.assert_allclose(subspace.explained_variance[:rank], expected, tolerance)
    codes = truth.wide(subspace.transform(torch.from_numpy(rows), whiten=True))
    white = np.diag(np.arange(codes.shape[1]) < rank)
    np.testing.assert_allclose(codes.T @ codes / (len(rows) - center), white, atol=tolerance)
    basis = truth.wide(subspace.components)
    np.testing.assert_allclose(basis @ basis.T, np.eye(len(basis)), atol=min(tolerance, 1e-5))


@pytest.mark.parametrize("unit", [1, 1e3, 1e9])
@pytest.mark.parametrize(("count", "rank"), [(1000, 32), (1000, 5), (20, 19)])
@pytest.mark.parametrize("center", [True, False])
def test_a_timestamp_hides_no_variance(unit, count, rank, center):
    rows = dated_table(count, 32, unit)
    for pca in fitted_both_ways(rows, rank, center=center):
        assert_resolves(pca.subspace_, rows, rank, 1e-10, center)


def test_columns_of_every_scale():
    scales = 10 ** np.random.default_rng(0).permutation(np.linspace(-9, 9, 32))
    rows = truth.spectrum_rows(500, 1 / np.arange(1, 33)).numpy() * scales
    assert_resolves(es.PCA().fit(rows).subspace_, rows, 32, 1e-9)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("method", "tolerance"), [("auto", 1e-5), ("sketch", 5e-3)])
@pytest.mark.parametrize(("others", "rank"), [(None, 6), (3, 4)])
def test_a_timestamp_beside_full_and_low_rank(dtype, method, tolerance, others, rank):
    rows = dated_table(2500, 80, 1e3, others).astype(dtype)
    for pca in fitted_both_ways(rows, 6, method=method):
        assert_resolves(pca.subspace_, rows, rank, tolerance)


def test_dependent_columns_beside_a_timestamp_have_no_variance():
    rows = dated_table(1000, 32, 1e3)
    rows[:, 1], rows[:, 2], rows[:, 3] = rows[:, 16], rows[:, 4] + rows[:, 5], 0.1
    for pca in fitted_both_ways(rows, 32):
        assert_resolves(pca.subspace_, rows, 29, 1e-9)


@pytest.mark.parametrize(("method", "tolerance"), [("auto", 1e-10), ("sketch", 5e-3)])
def test_the_fit_command_resolves_a_timestamp(tmp_path, method, tolerance):
    np.save(path := tmp_path / "rows.npy", rows := dated_table(2500, 80, 1e3))
    out = tmp_path / "basis.safetensors"
    call("fit", path, "--rank", "6", "--method", method, "--out", out).succeeded()
    assert_resolves(es.load(out)["data"], rows, 6, tolerance)
