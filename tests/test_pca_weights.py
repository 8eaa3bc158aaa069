"""`PCA` with sample weights, against NumPy's weighted covariance and against repeated rows."""

import pickle

import numpy as np
import pytest
import torch

import eigenstream as es
from tests import truth

ROWS = truth.decaying_rows(4000, 60).numpy()
CHANCE = np.random.default_rng(0)
# They depend on the rows, so that ignoring them would change the mean and the components.
WEIGHTS = CHANCE.exponential(size=4000) * np.exp(ROWS[:, 0] / ROWS[:, 0].std())
WHOLE = CHANCE.integers(0, 3, 4000) * (1 + 2 * (ROWS[:, 0] > 0.5))
CUTS = [1, 1, 8, 700, 730, 2500, 3990]
methods = pytest.mark.parametrize("method", ["exact", "sketch"])


def streamed(pca, rows, weights, cuts=CUTS):
    for part, own in zip(np.split(rows, cuts), np.split(weights, cuts), strict=True):
        pca.partial_fit(part, sample_weight=own)
    return pca


def both_ways(rows, weights, rank=4, **options):
    whole = es.PCA(rank, **options).fit(rows, sample_weight=weights)
    return whole, streamed(es.PCA(rank, **options), rows, weights)


def covariance(rows, weights, center=True):
    rows, shares = truth.wide(rows), weights / weights.sum()
    if not center:
        return (rows.T * shares) @ rows
    size = max(weights.sum(), 1 / (shares @ shares))
    return np.cov(rows.T, aweights=shares, ddof=0) * size / (size - 1)


def assert_is_pca_of(pca, matrix, tolerance=None):
    tolerance = tolerance or (1e-12 if pca.method == "exact" else 5e-3)
    values, rank = np.linalg.eigvalsh(matrix)[::-1], pca.n_components_
    np.testing.assert_allclose(pca.explained_variance_, values[:rank], tolerance)
    np.testing.assert_allclose(pca.subspace_.total_variance, values.sum(), tolerance)
    basis = np.linalg.qr(truth.wide(pca.components_).T).Q
    left_out = np.trace(matrix) - np.trace(basis.T @ matrix @ basis)
    assert left_out / values[rank:].sum() - 1 < tolerance / 10


@methods
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("scale", [1, 1e-5, 1e-250, 1e25])
def test_any_weights_give_the_weighted_covariance(method, center, scale):
    weights = WEIGHTS * scale
    for pca in both_ways(ROWS, weights, method=method, center=center):
        assert_is_pca_of(pca, covariance(ROWS, weights, center))
        np.testing.assert_allclose(pca.mean_, center * np.average(ROWS, 0, WEIGHTS), atol=1e-6)
        assert pca.n_samples_ == pytest.approx(weights.sum(), rel=1e-12, abs=0)


def test_weights_that_sum_to_less_than_one_are_numpys_reliability_weights():
    rows, weights = truth.wide(ROWS[:12]), WEIGHTS[:12] / WEIGHTS[:12].sum() / 2
    pca = es.PCA(4, method="exact").fit(rows, sample_weight=weights)
    assert_is_pca_of(pca, np.cov(rows.T, aweights=weights))
    scaled = (rows - np.average(rows, 0, weights)) * weights[:, None] ** 0.5
    np.testing.assert_allclose(pca.singular_values_, np.linalg.svd(scaled).S[:4])


@pytest.mark.parametrize(("count", "rank"), [(14, None), (4000, 4), (4000, 0.9)])
@pytest.mark.parametrize("center", [True, False])
def test_whole_weights_are_repeated_rows(count, rank, center):
    rows, weights = truth.wide(ROWS[:count]), WHOLE[:count]
    options = {"method": "exact", "center": center, "whiten": True}
    repeated = es.PCA(rank, **options).fit(rows.repeat(weights, 0))
    names = "components_ mean_ explained_variance_ explained_variance_ratio_ singular_values_"
    for pca in both_ways(rows, weights, rank, **options)[: 2 if rank else 1]:
        for name in [*names.split(), "noise_variance_", "n_samples_", "rank_"]:
            np.testing.assert_allclose(getattr(pca, name), getattr(repeated, name), atol=1e-9)
        np.testing.assert_allclose(pca.transform(rows), repeated.transform(rows), atol=1e-9)


@methods
@pytest.mark.parametrize("powers", [(0, 3, 0, -3), (-300, 25, -300, 25), (20, 0, -20, -300)])
def test_batches_of_very_unlike_weights_and_directions(method, powers):
    rows = np.concatenate([np.roll(part, i, 1) + i for i, part in enumerate(np.split(ROWS, 4))])
    weights = WEIGHTS * np.repeat(10.0 ** np.array(powers), 1000)
    by_batch = streamed(es.PCA(4, method=method), rows, weights, [1000, 2000, 3000])
    for pca in (*both_ways(rows, weights, method=method), by_batch):
        assert_is_pca_of(pca, covariance(rows, weights))


@methods
def test_batches_with_and_without_weights_mix(method):
    pca, weights = es.PCA(4, method=method), np.ones(4000)
    weights[10:2000], weights[3000:] = WEIGHTS[10:2000], 7
    pca.partial_fit(ROWS[:10]).partial_fit(ROWS[10:2000], sample_weight=weights[10:2000])
    pca = pickle.loads(pickle.dumps(pca.partial_fit(ROWS[2000:2005])))
    pca.partial_fit(ROWS[2005:3000]).partial_fit(ROWS[3000:], sample_weight=7)
    assert_is_pca_of(pca, covariance(ROWS, weights))
    pca.fit(ROWS[:2000], sample_weight=weights[:2000]).partial_fit(ROWS[2000:3000])
    assert_is_pca_of(pca, covariance(ROWS[:3000], weights[:3000]))


@methods
def test_a_row_of_weight_zero_is_removed_whatever_it_holds(method):
    kept, rows = WHOLE > 0, np.where(WHOLE[:, None] > 0, ROWS, np.float32("nan"))
    for pca in both_ways(rows, WHOLE, method=method):
        assert_is_pca_of(pca, truth.covariance(ROWS.repeat(WHOLE, 0)))
        assert pca.subspace_.count == kept.sum()
    codes = es.PCA(4, method=method).fit_transform(rows, sample_weight=WHOLE)
    expected = es.PCA(4, method=method).fit_transform(rows[kept], sample_weight=WHOLE[kept])
    np.testing.assert_allclose(codes[kept], expected, atol=1e-5)
    assert np.isnan(codes[~kept]).all()


@methods
def test_a_half_life_counts_the_rows_that_have_weight(method):
    rows = np.concatenate([ROWS[:3000], np.roll(ROWS[3000:], 1, 1)])
    weights = WHOLE * np.repeat([1e3, 1e2], [3000, 1000])
    ages = (weights > 0)[::-1].cumsum()[::-1]
    matrix = covariance(rows, weights * 0.5 ** (ages / 200))
    for pca in both_ways(rows, weights, method=method, half_life=200):
        assert_is_pca_of(pca, matrix, 0.03)  # rows fade in steps of 9%


def test_weights_have_the_leading_axes_of_tensors():
    rows, weights = torch.from_numpy(ROWS).view(8, 500, 60), torch.from_numpy(WHOLE).view(8, 500)
    pca = es.PCA(4, method="exact")
    assert pca.fit_transform(rows, sample_weight=weights).shape == (8, 500, 4)
    assert_is_pca_of(pca, covariance(ROWS, WHOLE))
    with pytest.raises(ValueError, match=r"weights of shape \(500, 8\) do not fit"):
        pca.fit(rows, sample_weight=weights.T)


@methods
def test_a_light_row_far_away_costs_no_accuracy(method):
    rows, weights = truth.wide(ROWS), WEIGHTS.copy()
    rows[0], weights[0] = 1e15, 1e-40
    for pca in both_ways(rows, weights, method=method):
        assert_is_pca_of(pca, covariance(rows, weights))


@methods
def test_bad_batches_are_refused_by_name_and_lose_nothing(method):
    pca = es.PCA(4, method=method).partial_fit(ROWS[:3990], sample_weight=WEIGHTS[:3990])
    bad = ROWS[:4].copy()
    bad[[0, 2]] = np.inf
    for call in (pca.fit, pca.partial_fit):
        with pytest.raises(ValueError, match="weight of row 1 is negative"):
            call(ROWS[:3], sample_weight=[1, -1, 1])
        with pytest.raises(ValueError, match="row 2 holds NaN or infinity"):
            call(bad, sample_weight=[0, 1, 1, 1])
    with pytest.raises(ValueError, match="every sample weight is zero"):
        pca.fit(ROWS, sample_weight=0)
    pca.partial_fit(bad, sample_weight=0).partial_fit(ROWS[3990:], sample_weight=WEIGHTS[3990:])
    assert_is_pca_of(pca, covariance(ROWS, WEIGHTS))
