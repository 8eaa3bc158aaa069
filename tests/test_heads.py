import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.utils.estimator_checks import check_estimator

import eigenstream as es
from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Classes
from eigenstream.core.linalg.gram_schmidt import correct, orthogonalise
from eigenstream.core.method import Contribution
from tests import truth


def noiseless(count, width, condition=1.0):
    features = truth.spectrum_rows(count, np.geomspace(1, condition**-2, width))
    weight = truth.spectrum_rows(3, np.ones(width), seed=1)
    return features, features @ weight.T, weight


def corrected(width, **options):
    """A layer at zero, and a call that gives it a batch and returns its weights after one step."""
    layer = torch.nn.Linear(width, 3, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(layer.weight)
    correction = es.MemoryCorrection(layer, ridge=0, **options)

    def step(features, targets):
        layer(features)
        correction.step(targets)
        return layer.weight.detach().clone()

    return step


@pytest.mark.parametrize("condition", [1, 1e3, 1e6])
def test_gram_schmidt_is_orthonormal_and_carries_the_targets(condition):
    features, targets, weight = noiseless(300, 100, condition)
    done = orthogonalise(features, targets)
    assert len(done.basis) == len(set(done.picked.tolist())) == 100
    np.testing.assert_allclose(done.basis @ done.basis.T, np.eye(100), atol=1e-11)
    np.testing.assert_allclose(done.targets, done.basis @ weight.T, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_gram_schmidt_finds_the_rank_at_any_scale(scale):
    rows = (truth.spectrum_rows(200, np.ones(37)) @ truth.spectrum_rows(37, np.ones(90))).float()
    assert len(orthogonalise(rows.double() * scale, rows[:, :0]).basis) == 37


@pytest.mark.parametrize("memory", ["selected", "condensed"])
@pytest.mark.parametrize("condition", [1, 1e2, 1e4, 1e6])
@pytest.mark.parametrize("gain", [0.3, 1.6])
def test_the_error_falls_at_the_rate_of_the_gain(memory, condition, gain):
    features, targets, weight = noiseless(2000, 12, condition)
    step = corrected(12, memory=memory, gain=gain)
    errors = [float((step(features, targets) - weight).norm()) for _ in range(8)]
    slope = np.polyfit(range(8), np.log(errors), 1)[0]
    assert slope == pytest.approx(np.log(abs(1 - gain)), rel=0.01)


@pytest.mark.parametrize("memory", ["selected", "condensed"])
def test_only_excited_directions_move(memory):
    features, targets, weight = noiseless(8, 8)
    for seen in range(1, 9):
        found = corrected(8, memory=memory, gain=0.5)(features[:seen], targets[:seen])
        before, after = truth.wide(-weight), truth.wide(found - weight)
        axes = np.linalg.svd(features[:seen].numpy()).Vh
        estimator = es.MemoryRegressor(memory=memory, fit_intercept=False)
        assert estimator.fit(features[:seen], targets[:seen]).excited_rank_ == seen
        np.testing.assert_allclose(after @ axes[:seen].T, before @ axes[:seen].T / 2, atol=1e-9)
        np.testing.assert_allclose(after @ axes[seen:].T, before @ axes[seen:].T, atol=1e-9)


@pytest.mark.parametrize(("gain", "converges"), [(1.95, True), (2.05, False)])
def test_the_correction_is_stable_below_a_gain_of_two(gain, converges):
    features, targets, true = noiseless(20, 10)
    done, weight = orthogonalise(features, targets), torch.zeros_like(true)
    for _ in range(300):
        weight = correct(weight, done.basis, done.targets, gain)
    error = (weight - true).norm()
    assert error < 1e-5 if converges else error > 1e5


@pytest.mark.parametrize("workers", [1, 3, 16])
@pytest.mark.parametrize("shuffled", [False, True])
def test_any_split_gives_pooled_ridge(workers, shuffled):
    features, labels = truth.blobs(3200, 40, classes=16)
    order = np.random.default_rng(0).permutation(3200) if shuffled else np.arange(3200)
    method, memories = HeadMethod(HeadSettings(40, ridge=7.0)), {}
    for worker, own in enumerate(np.array_split(order, workers)):
        accumulator = method.accumulator()
        for batch in np.array_split(own, 7):
            names, index = np.unique(labels[batch], return_inverse=True)
            classes = Classes(tuple(names.tolist()), torch.from_numpy(index))
            accumulator.add(Batch(torch.from_numpy(features[batch]), classes))
        memories[str(worker)] = Contribution(accumulator.snapshot())
    head = method.step(memories, None).head
    weight, bias = truth.ridge(features, np.eye(16)[labels], 7.0)
    np.testing.assert_allclose(head.weight, weight, atol=1e-10)
    np.testing.assert_allclose(head.bias, bias, atol=1e-10)
    errors = features @ weight.T + bias - np.eye(16)[labels]
    assert head.loss == pytest.approx((errors**2).sum(1).mean())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator", [es.MemoryClassifier(), es.MemoryClassifier("cross-entropy"), es.MemoryRegressor()]
)
def test_check_estimator(estimator):
    check_estimator(estimator)


def test_cross_validation_picks_a_ridge_near_leave_one_out():
    features, targets, _ = noiseless(150, 100)
    targets = targets + 10 * truth.spectrum_rows(150, np.ones(3), seed=2)
    best = RidgeCV(np.logspace(-2, 4, 100)).fit(features, targets).alpha_
    assert es.MemoryRegressor().fit(features, targets).ridge_ == pytest.approx(best, rel=0.3)


def test_string_classes_may_appear_at_any_time():
    features, labels = truth.blobs(900, 20, classes=3)
    names, classifier = np.array(["zebra", "ant", "mole"])[labels], es.MemoryClassifier(ridge=1)
    assert set(classifier.partial_fit(features[:5], names[:5]).predict(features)) == {"zebra"}
    for batch in np.array_split(np.arange(5, 900), 30):
        classifier.partial_fit(features[batch], names[batch])
    assert classifier.classes_.tolist() == ["ant", "mole", "zebra"]
    expected = truth.ridge(features, names[:, None] == classifier.classes_, 1)[0]
    np.testing.assert_allclose(classifier.coef_, expected, atol=1e-10)


def test_a_streams_cross_entropy_outlasts_a_change_of_its_memory():
    features, labels = map(torch.from_numpy, truth.blobs(12_000, 20, 4, noise=1.5))
    probe = es.MemoryClassifier("cross-entropy", ridge=1.0)
    for rows in torch.randperm(12_000, generator=torch.Generator().manual_seed(0)).split(150):
        probe.partial_fit(features[rows], labels[rows])
    head = probe.result()["data"]
    loss = torch.nn.functional.cross_entropy(head.scores(features), labels)
    assert head.loss == pytest.approx(float(loss), rel=0.1)


def test_cross_entropy_nears_logistic_regression():
    features, labels = truth.blobs(6000, 30, classes=6, noise=1.5)
    ours = es.MemoryClassifier("cross-entropy").fit(features, labels).predict_proba(features)
    theirs = LogisticRegression(max_iter=500).fit(features, labels).predict_proba(features)
    losses = [-np.log(found[np.arange(6000), labels]).mean() for found in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=0.005)


@pytest.mark.parametrize("memory", ["condensed", "selected"])
def test_degenerate_features_give_a_finite_head_and_their_rank(memory):
    features, labels = truth.blobs(300, 10, classes=3)
    padded = np.hstack([features, features[:, :4], np.zeros((300, 2)), np.full((300, 1), 0.1)])
    for rows, rank in ((slice(None), 10), (slice(0, 300, 60), 4), (slice(0, 300, 200), 1)):
        classifier = es.MemoryClassifier(memory=memory).fit(padded[rows], labels[rows])
        assert classifier.excited_rank_ == rank
        assert np.isfinite(classifier.coef_).all()


def test_the_selected_memory_is_exact_without_noise():
    features, targets, weight = noiseless(200, 15)
    regressor = es.MemoryRegressor(memory="selected")
    for rows in torch.arange(200).split(7):
        regressor.partial_fit(features[rows], targets[rows] + 2)
    np.testing.assert_allclose(regressor.coef_, weight, atol=1e-9)
    np.testing.assert_allclose(regressor.intercept_, 2)


@pytest.mark.parametrize("memory", ["condensed", "selected"])
def test_half_life_follows_a_change(memory):
    features, targets, weight = noiseless(4000, 10)
    regressor = es.MemoryRegressor(half_life=100, memory=memory)
    for rows in torch.arange(4000).split(50):
        regressor.partial_fit(features[rows], targets[rows] * (1 if rows[0] < 2000 else -1))
    np.testing.assert_allclose(regressor.coef_, -weight, atol=1e-3)


def test_bad_batches_are_named_and_change_nothing():
    features, targets, _ = noiseless(50, 6)
    regressor = es.MemoryRegressor().partial_fit(features, targets)
    before, broken = regressor.coef_.clone(), targets.clone()
    broken[4, 1] = torch.inf
    for batch, message in [
        ((features, targets[:49]), "50 rows but 49 targets"),
        ((features, broken), "target of row 4"),
        ((features[:, :5], targets), "5 features"),
        ((features, targets[:, :2]), "2 targets a row, not 3"),
        ((features / 0, targets), "row 0 holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            regressor.partial_fit(*batch)
    assert torch.equal(regressor.coef_, before)
    assert regressor.head_.count == 50


def test_targets_follow_their_rows_leading_axes_or_are_refused():
    features, labels = truth.blobs(600, 8, classes=3)
    flat, rows = es.MemoryClassifier().fit(features, labels), features.reshape(20, 30, 8)
    for fitting in (labels.reshape(20, 30), labels):
        assert es.MemoryClassifier().fit(rows, fitting).score(rows, fitting) == np.mean(
            flat.predict(features) == labels
        )
    for call in (flat.fit, flat.partial_fit, flat.score):
        with pytest.raises(ValueError, match=r"shape \(30, 20\) do not fit"):
            call(rows, labels.reshape(20, 30).T)


def test_a_head_on_a_subspace_refuses_another_basis(tmp_path):
    features, labels = truth.blobs(2000, 300, classes=4)
    subspace = es.PCA(8).fit(features).subspace_
    classifier = es.MemoryClassifier(subspace=subspace).partial_fit(features, labels)
    classifier.result().save(tmp_path / "head")
    assert (es.load(tmp_path / "head")["data"].predict(features) == labels).mean() > 0.99
    classifier.set_params(subspace=es.PCA(8).fit(features[:900]).subspace_)
    with pytest.raises(ValueError, match="another subspace"):
        classifier.partial_fit(features, labels)
