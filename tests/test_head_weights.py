"""Sample weights, class weights and flags, however the rows are shared among workers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier

import eigenstream as es
from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings, class_weight_of
from eigenstream.core.heads.targets import classes_of
from eigenstream.core.heads.validation.sample import SIZE
from eigenstream.core.method import StreamState
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec
from eigenstream.worker.client.stream import WorkerStream
from tests import truth

GENERATOR = np.random.default_rng(0)
LABELS = np.sort(GENERATOR.choice(4, 6000, p=[0.7, 0.2, 0.095, 0.005]))
FEATURES = GENERATOR.standard_normal((4, 30))[LABELS] * 0.4 + GENERATOR.standard_normal((6000, 30))
WEIGHTS = GENERATOR.lognormal(size=6000)
FLAGS = (FEATURES[:, :3] + GENERATOR.standard_normal((6000, 3)) > [0, 1, 2]).astype(int)


def pushes(settings, workers, rows=slice(None), weights=WEIGHTS):
    """Each worker's message for its run of the sorted rows, which it took in uneven batches."""
    spec = StreamSpec("data", HeadMethod(settings))
    for own in np.array_split(np.arange(6000)[rows], workers):
        stream, message = WorkerStream(spec), pb.Cache()
        for part in np.split(own, [1, 9, len(own) // 2]):
            given = torch.from_numpy(FEATURES[part]), classes_of(LABELS[part])
            stream.add(Batch(*given, weights=torch.from_numpy(weights[part])))
        stream.publish()
        spec.write_contribution(message, stream.pending.since({}))
        yield message


def pooled(settings, *arguments, **options):
    spec = StreamSpec.from_message(StreamSpec("data", HeadMethod(settings)).to_message())
    given = enumerate(pushes(settings, *arguments, **options))
    state = StreamState("data", spec.method, {str(n): spec.read_contribution(m) for n, m in given})
    return replace(state, live=state.step()).solve()


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 0.25, 3: 40}])
@pytest.mark.parametrize("workers", [1, 5])
def test_any_split_gives_scikit_learns_ridge_classifier(class_weight, workers):
    """Its targets are ±1, and so its coefficients are twice those for one-hot targets."""
    peer = RidgeClassifier(3.0, class_weight=class_weight).fit(FEATURES, LABELS, WEIGHTS)
    head = pooled(HeadSettings(30, ridge=3.0, class_weight=class_weight_of(class_weight)), workers)
    np.testing.assert_allclose(2 * head.weight, peer.coef_, atol=1e-10)
    np.testing.assert_allclose(2 * head.bias - 1, peer.intercept_, atol=1e-10)
    assert head.majority_share == pytest.approx(WEIGHTS[LABELS == 0].sum() / WEIGHTS.sum())
    probe = es.MemoryClassifier(ridge=3.0, class_weight=class_weight)
    np.testing.assert_allclose(
        2 * probe.fit(FEATURES, LABELS, WEIGHTS).coef_, peer.coef_, atol=1e-10
    )


@pytest.mark.parametrize("class_weight", [(), "balanced"])
def test_the_default_head_and_its_score_do_not_depend_on_the_split(class_weight):
    one, five = (pooled(HeadSettings(30, class_weight=class_weight), n) for n in (1, 5))
    assert five.ridge == pytest.approx(one.ridge)
    assert five.validation_score == pytest.approx(one.validation_score)
    np.testing.assert_allclose(five.weight, one.weight, atol=1e-10)


def test_a_rare_class_is_sampled_whole():
    (message,) = pushes(HeadSettings(30), 1)
    assert len(message.validation.ids) == SIZE
    assert list(message.validation.classes).count(3) == (LABELS == 3).sum()


@pytest.mark.parametrize("class_weight", [(), "balanced"])
def test_a_private_push_holds_no_row(class_weight):
    settings = HeadSettings(30, private=True, class_weight=class_weight)
    (many,), (few,) = pushes(settings, 1), pushes(settings, 1, slice(None, None, 300))
    assert not many.validation.HasField("rows")
    assert many.ByteSize() < FEATURES.nbytes / 8
    assert not few.validation.HasField("rows")


def test_no_job_can_talk_a_worker_into_sending_rows():
    own, fixed = (HeadMethod(HeadSettings(30, private=private)) for private in (True, False))
    assert own.adopt(fixed).settings.private


def test_workers_with_unlike_targets_score_a_servers_head_as_one_process_would(served):
    """The first one scores a head that has yet to hear of most rows, which must not count."""
    targets, model = (
        np.sort(FEATURES[:, 0]) + FEATURES[:, 1],
        torch.nn.Sequential(torch.nn.Identity()),
    )
    features = np.c_[np.sort(FEATURES[:, 0]), FEATURES[:, 2:]]
    workers, scores = [], []
    for own in np.array_split(np.arange(6000), 2):
        with (
            es.probe(model, "0", ridge=1.0, server=served[1], job="j") as probes,
            probes.targets(targets[own]),
        ):
            model(torch.from_numpy(features[own]))
        workers.append(probes)
        scores.append(probes.result()["0"].validation_score)
    whole = es.MemoryRegressor(ridge=1.0).fit(features, targets)
    assert scores[1] is None  # the second one's rows are unlike the whole job's
    assert workers[0].result()["0"].validation_score == pytest.approx(
        whole.validation_score_, abs=0.02
    )


def test_copies_on_other_workers_count_once_though_their_rows_are_withheld():
    rows, settings = np.arange(0, 6000, 170), HeadSettings(30, private=True)
    once, thrice = (pooled(settings, n, np.tile(rows, n), np.ones(6000)) for n in (1, 3))
    assert thrice.ridge == pytest.approx(3 * once.ridge)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("count", [20, 6000])
def test_a_weighted_regressor(intercept, count):
    features, weights = FEATURES[:count] + 3, np.where(np.arange(count) % 5, WEIGHTS[:count], 0)
    targets = features[:, :2] * features[:, 2:4]
    peer = Ridge(0.5, fit_intercept=intercept).fit(features, targets, weights)
    ours = es.MemoryRegressor(ridge=0.5, fit_intercept=intercept)
    for part in np.array_split(np.arange(count), 7):
        spoilt = np.where(weights[part, None] > 0, features[part], np.nan)
        ours.partial_fit(spoilt, targets[part], sample_weight=weights[part])
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=1e-10)
    np.testing.assert_allclose(ours.intercept_, peer.intercept_, atol=1e-10)


def test_a_half_life_is_a_weight_for_each_row():
    ages = 2.0 ** (-np.arange(5999, -1, -1) / 700)
    ours = es.MemoryRegressor(ridge=2.0, half_life=700)
    for part in np.array_split(np.arange(6000), 23):
        ours.partial_fit(FEATURES[part], LABELS[part] * 1.0, sample_weight=WEIGHTS[part])
    peer = Ridge(2.0).fit(FEATURES, LABELS, WEIGHTS * ages)
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=1e-10)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.25, 3: 40}])
def test_weighted_cross_entropy(class_weight):
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12, class_weight=class_weight)
    ours = es.MemoryClassifier("cross-entropy", ridge=1.0, class_weight=class_weight)
    found = (x.fit(FEATURES, LABELS, WEIGHTS).predict_proba(FEATURES) for x in (ours, peer))
    np.testing.assert_allclose(*found, atol=0.01)


@pytest.mark.parametrize("unit", [1e-50, 1e25])
def test_cross_entropy_takes_weights_that_float32_cannot_hold(unit):
    rows, labels = FEATURES[::10].astype(np.float32), LABELS[::10]
    found = (es.MemoryClassifier("cross-entropy", ridge=w).fit(rows, labels, w) for w in (1, unit))
    np.testing.assert_allclose(*(each.predict_proba(rows) for each in found), atol=1e-3)


def test_flags_give_each_label_a_head(tmp_path):
    ours = es.MemoryClassifier(ridge=2.0).fit(FEATURES, FLAGS, WEIGHTS)
    peer = RidgeClassifier(2.0).fit(FEATURES, FLAGS, WEIGHTS)
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=1e-10)
    ours.result().save(tmp_path / "head")
    np.testing.assert_array_equal(
        es.load(tmp_path / "head")["data"].predict(FEATURES), peer.predict(FEATURES)
    )
    assert ours.validation_score_ == pytest.approx(peer.score(FEATURES, FLAGS, WEIGHTS), abs=0.03)
    ours = es.MemoryClassifier("cross-entropy", ridge=1.0).fit(FEATURES, FLAGS)
    peer = OneVsRestClassifier(LogisticRegression(tol=1e-10)).fit(FEATURES, FLAGS)
    np.testing.assert_allclose(
        ours.predict_proba(FEATURES), peer.predict_proba(FEATURES), atol=0.005
    )


@pytest.mark.parametrize(
    ("labels", "weights", "message"),
    [
        (LABELS, np.r_[WEIGHTS[:7], -1, WEIGHTS[8:]], "weight of row 7 is negative"),
        (LABELS, WEIGHTS[1:], "6,000 rows but sample weights of shape"),
        (LABELS, WEIGHTS * 0, "every sample weight is zero"),
        (LABELS, LABELS == 2, "one class, 2"),
        (LABELS * 0 - 100, None, "every label is -100"),
        (LABELS[1:], None, "6,000 rows but 5,999 targets"),
        (FLAGS + (np.arange(6000) == 9)[:, None] * 2, None, "flags of row 9"),
    ],
)
def test_bad_labels_and_weights_are_refused_and_lose_nothing(labels, weights, message):
    probe = es.MemoryClassifier(ridge=1.0).fit(FEATURES, LABELS)
    with pytest.raises(ValueError, match=message):
        probe.fit(FEATURES, labels, weights)
    np.testing.assert_allclose(
        probe.coef_, truth.ridge(FEATURES, np.eye(4)[LABELS], 1)[0], atol=1e-10
    )


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ({0: -1}, "negative"),
        ({"0": 2}, "none of the labels"),
        ({0: 0, 1: 0, 2: 0}, "needs two"),
        ("even", "'balanced' or"),
    ],
)
def test_bad_class_weights(class_weight, message):
    with pytest.raises(ValueError, match=message):
        es.MemoryClassifier(class_weight=class_weight).fit(FEATURES, LABELS)


def test_a_balanced_fit_refuses_rows_that_would_change_its_weights():
    probe = es.MemoryClassifier(class_weight="balanced").fit(FEATURES, LABELS)
    with pytest.raises(ValueError, match="other class weights"):
        probe.partial_fit(FEATURES[:9], LABELS[:9])
