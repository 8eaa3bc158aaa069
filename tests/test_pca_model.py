"""`PCA` in scikit-learn's place: its model and options, shares of variance, and few rows."""

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn import decomposition
from sklearn.model_selection import GridSearchCV

import eigenstream as es
from eigenstream.core.subspace import fitted
from tests import truth
from tests.processes import call
from tests.test_pca import dated_table, jacobi_variances

ROWS = truth.decaying_rows(1500, 30).double().numpy()


def needed(rows, share):
    values = np.linalg.svd(truth.wide(rows) - truth.wide(rows).mean(0), compute_uv=False) ** 2
    return int(np.searchsorted(values.cumsum() / values.sum(), share)) + 1


def model_covariance(rows, rank):
    values, vectors = truth.pca(rows, rows.shape[1])
    values = np.concatenate([values[:rank], np.full(len(values) - rank, values[rank:].mean())])
    return vectors.T * values @ vectors


@pytest.mark.parametrize("rank", [0, 4, 29])
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, lambda rows: torch.tensor(rows).float()])
def test_the_model_is_a_gaussian(rank, whiten, kind):
    train, test = kind(ROWS[:1200]), kind(ROWS[1200:])
    pca, expected = es.PCA(rank, whiten=whiten).fit(train), model_covariance(train, rank)
    tolerance = 1e-10 if kind is np.asarray else 2e-4
    found = pca.get_covariance(), pca.get_precision(), pca.score_samples(test)
    assert all(type(each) is type(test) and each.dtype == test.dtype for each in found)
    density = multivariate_normal(truth.wide(train).mean(0), expected).logpdf(truth.wide(test))
    for ours, right in zip(found, (expected, np.linalg.inv(expected), density), strict=True):
        np.testing.assert_allclose(ours, right, atol=tolerance * abs(right).max())
    assert pca.score(test) == pytest.approx(density.mean(), rel=tolerance)
    assert pca.noise_variance_ == pytest.approx(np.linalg.eigvalsh(expected)[0], rel=tolerance)
    weights = np.arange(300) % 3
    assert pca.score(test, sample_weight=weights) == pytest.approx(
        np.average(density, weights=weights), rel=tolerance
    )
    assert pca.transform(test).shape == (300, rank)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_singular_model_gives_no_likelihood_to_rows_off_it(dtype):
    rows = ROWS[:10].astype(dtype)
    pca, covariance = es.PCA().fit(rows), truth.covariance(rows)
    assert pca.noise_variance_ == 0
    right = multivariate_normal(truth.wide(rows).mean(0), covariance, allow_singular=True)
    np.testing.assert_allclose(pca.score_samples(rows), right.logpdf(rows), 1e-5)
    np.testing.assert_allclose(pca.get_precision(), np.linalg.pinv(covariance, 1e-10), atol=1e-3)
    assert (pca.score_samples(ROWS[10:20].astype(dtype)) == -np.inf).all()


@pytest.mark.parametrize("count", [60, 2500])
@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-8), ("sketch", 0.03)])
def test_the_noise_beside_a_timestamp(count, method, tolerance):
    rows = dated_table(count, 80, 1e3)
    expected = jacobi_variances(rows)[6:].mean()
    for pca in (es.PCA(6, method=method).fit(rows), es.PCA(6, method=method).partial_fit(rows)):
        assert pca.noise_variance_ == pytest.approx(expected, rel=tolerance)


def spiked(seed, count=300, rank=5):
    spectrum = np.concatenate([np.linspace(4, 0.6, rank), np.zeros(20 - rank)]) + 1
    return truth.spectrum_rows(count, spectrum, seed).numpy()


def test_minkas_rank_is_scikit_learns():
    every = [spiked(seed, count, seed + 1) for seed in range(12) for count in (25, 100, 900)]
    ours = [es.PCA("mle").fit(rows).n_components_ for rows in every]
    assert ours == [decomposition.PCA("mle").fit(rows).n_components_ for rows in every]
    assert len(set(ours)) > 8
    pca = es.PCA("mle").fit(ROWS)
    with pytest.raises(ValueError, match="as many rows as the width of 30, not 9"):
        pca.fit(ROWS[:9])
    assert pca.n_samples_ == len(ROWS)


def test_a_search_by_likelihood_agrees_with_scikit_learn():
    ours, theirs = (
        GridSearchCV(kind(svd_solver="full"), {"n_components": [0, 2, 5, 12]}, cv=3).fit(spiked(0))
        for kind in (es.PCA, decomposition.PCA)
    )
    np.testing.assert_allclose(*(each.cv_results_["mean_test_score"] for each in (ours, theirs)))


def test_seeds_and_solvers():
    rows = truth.decaying_rows(1500, 200).double().numpy()

    def components(**options):
        return es.PCA(5, **options).fit(rows).components_

    for seed in (lambda: None, lambda: 3, lambda: np.random.RandomState(3)):
        found = components(random_state=seed())
        np.testing.assert_array_equal(found, components(random_state=seed()))
        assert not np.array_equal(found, components(random_state=4))
        assert 1e-12 < truth.excess(found, rows) < 5e-4
    for solver in ("full", "covariance_eigh", "arpack"):
        assert truth.excess(components(svd_solver=solver, copy=False), rows) < 1e-12
    with pytest.raises(ValueError, match="is exact, and method='sketch' is not"):
        components(svd_solver="full", method="sketch")
    with pytest.raises(TypeError, match="iterated_power"):
        components(iterated_power=7)


FLAT = truth.spectrum_rows(1100, np.linspace(1, 0.5, 400)).float().numpy()


@pytest.mark.parametrize("method", ["auto", "sketch"])
def test_a_share_is_reached_unless_it_is_capped(method, tmp_path):
    assert (rank := needed(FLAT, 0.95)) > 300
    assert es.PCA(0.95, method=method).fit(FLAT).n_components_ == rank
    assert es.PCA(0.95, method=method).partial_fit(FLAT).n_components_ == rank
    assert es.PCA(0.95, method=method, max_components=40).fit(FLAT).n_components_ == 40
    np.save(path := tmp_path / "rows.npy", FLAT)
    out = tmp_path / "basis.safetensors"
    call("fit", path, "--rank", "0.95", "--method", method, "--out", out).succeeded()
    assert len(es.load(out)["data"].components) == rank


def test_a_sketch_grows_to_a_share_or_says_that_it_cannot(monkeypatch):
    monkeypatch.setattr(fitted, "_TRIED_RANKS", (8, 24, 60))
    pca = es.PCA(0.2, method="sketch").fit(FLAT)
    assert pca.explained_variance_ratio_.sum() >= 0.2
    assert pca.n_components_ <= needed(FLAT, 0.2) + 2
    with pytest.raises(
        ValueError, match=r"components hold only \d+\.\d+% of the variance, not 90%"
    ):
        es.PCA(0.9, method="sketch").fit(FLAT)
    assert es.PCA(0.9).fit(FLAT).n_components_ == needed(FLAT, 0.9)
    pca = es.PCA(0.8, method="sketch").fit(truth.decaying_rows(1100, 400))
    with pytest.raises(ValueError, match="of the variance, not 80%"):
        pca.partial_fit(FLAT).transform(FLAT)


def test_a_stream_too_wide_for_an_uncapped_share_is_refused_at_once():
    with pytest.raises(ValueError, match="at width 9,000, a share of the variance needs a cap"):
        es.PCA(0.9).partial_fit(np.ones((2, 9000)))


@pytest.mark.parametrize(("width", "rank"), [(16_384, 8), (16_384, 0.5), (20_000, 0.5)])
def test_few_wide_rows(width, rank, tmp_path):
    rows = np.random.default_rng(0).standard_normal((40, width), np.float32)
    np.save(path := tmp_path / "rows.npy", rows)
    out = tmp_path / "basis.safetensors"
    call("fit", path, "--rank", rank, "--out", out).succeeded()
    values = np.linalg.svd(truth.wide(rows) - truth.wide(rows).mean(0), compute_uv=False) ** 2 / 39
    expected = values[: rank if rank > 1 else needed(rows, rank)]
    for subspace in (es.load(out)["data"], es.PCA(rank).fit(rows).subspace_):
        np.testing.assert_allclose(subspace.explained_variance, expected, 1e-6)
        np.testing.assert_allclose(truth.variances_along(subspace.components, rows), expected, 1e-6)
