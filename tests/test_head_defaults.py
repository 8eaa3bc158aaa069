"""Heads with default settings, on data that fools a careless choice of ridge."""

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import balanced_accuracy_score, log_loss, r2_score

import eigenstream as es
from eigenstream.core.heads.validation.sample import SIZE
from tests import truth


def classes(count, width, how_many, spread, shares=None):
    generator = np.random.default_rng(0)
    centres = generator.standard_normal((how_many, width)) * spread
    labels = generator.choice(how_many, count, p=shares)
    return centres[labels] + generator.standard_normal((count, width)), labels


def linear(count, width, noise):
    generator = np.random.default_rng(1)
    features = generator.standard_normal((count, width))
    signal = features @ generator.standard_normal(width) / width**0.5
    return features, signal + noise * generator.standard_normal(count)


def test_one_repeated_row_of_500_wide_ones_changes_nothing():
    features, labels = classes(3500, 768, 2, 0.075)
    once, again = (
        es.MemoryClassifier().fit(features[rows], labels[rows]).score(features[500:], labels[500:])
        for rows in (np.arange(500), np.r_[:500, 0])
    )
    assert again == pytest.approx(once, abs=0.005)
    assert once > 0.8


@pytest.mark.parametrize(
    ("copies", "jitter"), [(2, 0), (30, 0), (2, 1e-3), (2, 0.3), (5, 0.1), (20, 0.01)]
)
def test_copies_and_near_copies_of_every_row_count_as_one(copies, jitter):
    features, targets = linear(4300, 400, noise=1.1)
    test = features[300:], targets[300:]
    once = es.MemoryRegressor().fit(features[:300], targets[:300])
    copied = np.tile(features[:300], (copies, 1))
    copied += jitter * np.random.default_rng(2).standard_normal(copied.shape)
    again = es.MemoryRegressor().fit(copied, np.tile(targets[:300], copies))
    assert once.score(*test) > 0.12
    # A sample that lacks some near-copies may move the ridge by one step of its grid.
    tolerance = 1e-9 if not jitter else 0.01 if len(copied) < SIZE else 0.015
    assert again.score(*test) == pytest.approx(once.score(*test), abs=tolerance)
    assert again.validation_score_ == pytest.approx(once.validation_score_, abs=0.04)


def test_copies_do_not_fool_the_folds_of_cross_entropy():
    features, labels = classes(2200, 150, 3, 0.12)
    twins = features[:200] + 0.05 * np.random.default_rng(2).standard_normal((200, 150))
    once, again = (
        es.MemoryClassifier("cross-entropy").fit(rows, np.resize(labels[:200], len(rows)))
        for rows in (features[:200], np.vstack([features[:200], features[:200], twins]))
    )
    losses = [log_loss(labels[200:], each.predict_proba(features[200:])) for each in (once, again)]
    assert losses[1] == pytest.approx(losses[0], rel=0.03)
    assert again.validation_score_ < once.score(features[200:], labels[200:]) + 0.08


@pytest.mark.parametrize("loss", ["squared", "cross-entropy"])
def test_rows_that_recur_like_common_words_are_learned(loss):
    """No word says anything of another's label, so holding whole words out would learn nothing."""
    generator = np.random.default_rng(0)
    table, tags = generator.standard_normal((60, 128)), generator.integers(0, 2, 60)
    words = generator.choice(60, 4000, p=(shares := 1 / np.arange(5, 65)) / shares.sum())
    probe = es.MemoryClassifier(loss).fit(table[words], tags[words])
    assert probe.score(table, tags) == 1
    assert probe.validation_score_ > 0.9


@pytest.mark.parametrize("loss", ["squared", "cross-entropy"])
@pytest.mark.parametrize("others", [0, 3])
@pytest.mark.parametrize("coded", ["one-hot", "embedded"])
def test_rows_that_share_a_category_are_no_copies(loss, others, coded):
    generator = np.random.default_rng(0)
    table = np.eye(100) if coded == "one-hot" else generator.standard_normal((100, 120))
    levels, chances = generator.integers(0, 100, 5000), generator.choice([0.2, 0.8], 100)
    features = np.c_[table[levels], generator.standard_normal((5000, others))]
    labels = generator.random(5000) < chances[levels]
    probe = es.MemoryClassifier(loss).fit(features[:1000], labels[:1000])
    assert (score := probe.score(features[1000:], labels[1000:])) > 0.75
    assert probe.validation_score_ == pytest.approx(score, abs=0.05)


@pytest.mark.parametrize("loss", ["squared", "cross-entropy"])
def test_an_oversampled_class_is_a_weighted_one(loss):
    features, labels = classes(600, 60, 2, 0.2, shares=[0.95, 0.05])
    counts = np.where(labels, np.random.default_rng(0).poisson(19, 600), 1)
    weighted = es.MemoryClassifier(loss).fit(features, labels, counts)
    copied = es.MemoryClassifier(loss).fit(features.repeat(counts, 0), labels.repeat(counts))
    assert copied.validation_score_ == pytest.approx(weighted.validation_score_)
    np.testing.assert_allclose(copied.coef_, weighted.coef_, atol=1e-6)


def test_one_enormous_weight_leaves_the_other_rows_their_say():
    features, targets = linear(1200, 20, noise=0.3)
    regressor = es.MemoryRegressor().fit(features[:600], targets[:600], np.r_[1e12, np.ones(599)])
    assert regressor.score(features[600:], targets[600:]) > 0.85


def test_targets_far_from_zero_keep_their_digits_beside_float32_rows():
    features, targets = linear(500, 5, noise=0.01)
    features, targets = features.astype(np.float32), targets + 1.7e9
    assert es.MemoryRegressor().fit(features, targets).score(features, targets) > 0.999


@pytest.mark.parametrize("ridge", [None, 1.0])
@pytest.mark.parametrize("unit", [1, 1e3, 1e9])
def test_a_timestamp_beside_columns_of_unit_scale(unit, ridge):
    features, targets = linear(2000, 9, noise=0.03)
    times = np.random.default_rng(2).uniform(0, 3e7, 2000)
    table, targets = np.c_[(1.7e9 + times) * unit, features], targets + times / 3e7
    regressor = es.MemoryRegressor(ridge=ridge).fit(table[:1000], targets[:1000])
    assert regressor.excited_rank_ == 10
    assert regressor.score(table[1000:], targets[1000:]) > 0.998
    if ridge:  # beside so large a column's weight the penalty is nothing, whatever its unit
        weight = truth.ridge(np.c_[times, features][:1000], targets[:1000, None], ridge)[0][0]
        np.testing.assert_allclose(regressor.coef_ * np.r_[unit, np.ones(9)], weight, rtol=1e-6)


@pytest.mark.parametrize("loss", ["squared", "cross-entropy"])
@pytest.mark.parametrize("telling", ["large", "small"])
def test_columns_are_standardised_only_where_that_helps(loss, telling):
    features, labels = classes(3150, 10, 2, 0.6)
    noise = np.random.default_rng(2).standard_normal((3150, 100))
    features = np.c_[features, noise * (0.02 if telling == "large" else 50)]
    probe = es.MemoryClassifier(loss).fit(features[:150], labels[:150])
    assert probe.head_.standardised == (telling == "small")
    assert probe.score(features[150:], labels[150:]) > 0.8


def test_each_target_gets_its_own_ridge():
    features, clean = linear(2300, 100, noise=0.01)
    targets = np.c_[clean, 100 * np.random.default_rng(2).standard_normal(2300)]
    regressor = es.MemoryRegressor().fit(features[:300], targets[:300])
    scores = r2_score(targets[300:], regressor.predict(features[300:]), multioutput="raw_values")
    assert scores[0] > 0.9997
    assert scores[1] > -0.03
    for column, ridge in enumerate(regressor.ridge_):
        weight = truth.ridge(features[:300], targets[:300, [column]], ridge)[0][0]
        np.testing.assert_allclose(regressor.coef_[column], weight, atol=1e-9)


def test_the_score_is_that_of_leaving_each_row_out():
    features, targets = linear(150, 100, noise=0.5)
    weights = np.random.default_rng(2).uniform(0.2, 3, 150)
    peer = RidgeCV([30.0], scoring="r2", store_cv_results=True).fit(features, targets)
    found = es.MemoryRegressor(ridge=30.0).fit(features, targets).validation_score_
    assert found == pytest.approx(r2_score(targets, peer.cv_results_[:, 0]))
    left_out = []
    for row in range(150):
        rest = np.arange(150) != row
        weight, bias = truth.ridge(features[rest], targets[rest, None], 30.0, weights[rest])
        left_out.append((weight @ features[row] + bias)[0])
    weighted = es.MemoryRegressor(ridge=30.0).fit(features, targets, weights).validation_score_
    assert weighted == pytest.approx(r2_score(targets, left_out, sample_weight=weights))


@pytest.mark.parametrize(
    "options", [{}, {"loss": "cross-entropy"}, {"memory": "selected"}, {"class_weight": "balanced"}]
)
def test_the_score_of_many_rows_is_near_that_on_new_ones(options):
    features, labels = classes(30_000, 12, 3, 0.4, shares=[0.7, 0.28, 0.02])
    head = es.MemoryClassifier(**options).fit(features[: 4 * SIZE], labels[: 4 * SIZE]).head_
    new = (head.predict(features[4 * SIZE :]) == labels[4 * SIZE :]).mean()
    assert head.validation_score == pytest.approx(new, abs=0.025)
    assert head.majority_share == pytest.approx(0.7, abs=0.025)


@pytest.mark.parametrize("loss", ["squared", "cross-entropy"])
@pytest.mark.parametrize("width", [5, 200])
def test_labels_that_mean_nothing_score_as_chance_does(loss, width):
    features = linear(400, width, noise=0)[0]
    score = es.MemoryClassifier(loss).fit(features, np.arange(400) % 4).validation_score_
    assert 0.17 < score < 0.33


def test_the_squared_loss_gives_probabilities_too():
    features, labels = classes(6000, 30, 8, 0.35)
    head = es.MemoryClassifier().fit(features[:3000], labels[:3000]).head_
    ours = head.probabilities(head.scores(torch.from_numpy(features[3000:])))
    theirs = LogisticRegression().fit(features[:3000], labels[:3000]).predict_proba(features[3000:])
    assert log_loss(labels[3000:], ours) < 1.1 * log_loss(labels[3000:], theirs)


ZIPF = 1 / np.arange(1, 101)


@pytest.mark.parametrize(
    ("shape", "shares"),
    [
        pytest.param((4000, 24, 300, 1.0), None, id="300 classes"),
        pytest.param((8000, 24, 100, 0.9), ZIPF / ZIPF.sum(), id="Zipf"),
        pytest.param((100_000, 20, 2, 0.55), [0.999, 0.001], id="rare positives"),
    ],
)
def test_cross_entropy_on_many_or_skewed_classes(shape, shares):
    features, labels = classes(*shape, shares)
    features, half = features.astype(np.float32), len(labels) * 2 // 3
    known = np.flatnonzero(np.isin(labels, labels[:half]))[half:]
    ours, theirs = (
        each.fit(features[:half], labels[:half])
        for each in (es.MemoryClassifier("cross-entropy"), LogisticRegression(tol=1e-6))
    )
    rows, true = features[known], labels[known]
    losses = [log_loss(true, x.predict_proba(rows), labels=x.classes_) for x in (ours, theirs)]
    recalls = [balanced_accuracy_score(true, x.predict(rows)) for x in (ours, theirs)]
    assert losses[0] < 1.03 * losses[1]
    assert recalls[0] > max(recalls[1] - 0.03, 0.55)


@pytest.mark.parametrize("how_many", [2, 7])
@pytest.mark.parametrize("ridge", [0.01, 10.0])
def test_cross_entropy_converges_to_logistic_regression(how_many, ridge):
    features, labels = classes(1500, 40, how_many, 0.3)
    features = features * np.geomspace(0.1, 10, 40) + 500
    peer = LogisticRegression(C=1 / ridge, solver="newton-cholesky", tol=1e-12)
    wanted = peer.fit(features - 500, labels).predict_proba(features - 500)
    probe = es.MemoryClassifier("cross-entropy", ridge=ridge).fit(features.astype("f4"), labels)
    assert probe.head_.converged
    np.testing.assert_allclose(probe.predict_proba(features), wanted, atol=0.005)


def test_a_fit_with_too_few_passes_says_how_far_it_got():
    features, labels = classes(1500, 40, 7, 0.3)

    def penalised(probe):
        loss = log_loss(labels, probe.predict_proba(features), normalize=False)
        return loss + (probe.coef_**2).sum() / 2

    with pytest.warns(ConvergenceWarning, match="above the least"):
        short = es.MemoryClassifier("cross-entropy", ridge=1, passes=4).fit(features, labels)
    best = LogisticRegression(tol=1e-10, max_iter=1000).fit(features, labels)
    assert 0.3 < short.head_.shortfall / (penalised(short) / penalised(best) - 1) < 3


def test_a_stream_goes_on_from_a_fit():
    features, labels = classes(4000, 20, 12, 0.8, shares=ZIPF[:12] / ZIPF[:12].sum())
    probe = es.MemoryClassifier("cross-entropy").fit(features[:3000], labels[:3000])
    before, ridge = probe.predict_proba(features), probe.ridge_
    after = probe.partial_fit(features[3000:3020], labels[3000:3020]).predict_proba(features)
    assert probe.ridge_ == ridge
    assert np.abs(after - before).max() < 0.02


def test_a_class_that_is_declared_after_a_fit_leaves_the_others_their_scores():
    features, labels = classes(600, 10, 3, 1.0)
    probe = es.MemoryClassifier("cross-entropy").fit(features, labels + 1)
    probe.partial_fit(features[:4], [-100] * 4, classes=[0, 1, 2, 3])
    assert probe.score(features, labels + 1) > 0.9


def test_only_the_ridge_may_change_in_mid_stream():
    features, targets = linear(200, 5, noise=0.3)
    regressor = es.MemoryRegressor(ridge=1.0).partial_fit(features[:100], targets[:100])
    regressor.set_params(ridge=500.0).partial_fit(features[100:], targets[100:])
    np.testing.assert_allclose(regressor.coef_, truth.ridge(features, targets[:, None], 500)[0][0])
    with pytest.raises(ValueError, match="only the ridge"):
        regressor.set_params(half_life=9).partial_fit(features, targets)


def test_a_live_head_keeps_its_ridge_but_a_flush_chooses_it_afresh():
    features, targets = (torch.from_numpy(part) for part in linear(1500, 10, noise=3))
    correction = es.MemoryCorrection(layer := torch.nn.Linear(10, 1).double())
    for rows in torch.arange(1500).split(50):
        layer(features[rows])
        correction.step(targets[rows])
    whole = es.MemoryRegressor().fit(features, targets)
    assert correction.result()["data"].ridge == pytest.approx(whole.ridge_)


def test_a_stream_of_many_classes_has_useful_probabilities():
    features, labels = classes(8000, 64, 200, 0.5)
    probe = es.MemoryClassifier("cross-entropy")
    for rows in np.array_split(np.arange(6000), 6):
        probe.partial_fit(features[rows], labels[rows])
    chances = probe.predict_proba(features[6000:])
    assert log_loss(labels[6000:], chances, labels=probe.classes_) < 0.45 * np.log(200)


@pytest.mark.parametrize("loss", ["squared", "cross-entropy"])
def test_labels_of_minus_100_are_skipped_with_their_rows(loss):
    features, labels = classes(600, 8, 3, 0.7)
    skipped = np.arange(600) % 4 == 0
    spoilt = np.where(skipped[:, None], np.nan, features), np.where(skipped, -100, labels)
    clean = es.MemoryClassifier(loss).fit(features[~skipped], labels[~skipped])
    tokens = torch.from_numpy(spoilt[0]).view(20, 30, 8), torch.from_numpy(spoilt[1]).view(20, 30)
    for given in (spoilt, tokens):
        probe = es.MemoryClassifier(loss).fit(*given)
        assert (probe.classes_.tolist(), probe.head_.count) == ([0, 1, 2], 450)
        np.testing.assert_allclose(probe.coef_, clean.coef_, atol=1e-9)
        assert probe.score(*given) == clean.score(features[~skipped], labels[~skipped])
    assert clean.score(spoilt[0], spoilt[1][:, None]) == clean.score(*spoilt)
