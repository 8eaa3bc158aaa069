"""`evaluate`, against scikit-learn."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import eigenstream as es
from eigenstream.launch import evaluation
from tests.head_commands import (
    FEATURES,
    FLAGS,
    LABELS,
    NAMES,
    SKIPPED,
    VALUES,
    WEIGHTS,
    classifier,
    column,
    evaluate,
    figures,
    made_head,
    saved,
    tagger,
    transform,
    write_files,
)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation, "_PIECE_VALUES", 1)  # so that the rows come in three pieces
    write_files()


def test_a_classifier_is_evaluated_as_scikit_learn_would():
    _, scores = classifier()
    np.save("rows.npy", np.where(SKIPPED[:, None], np.nan, FEATURES))
    targets = saved("some.npy", np.where(SKIPPED, -100, LABELS))
    found = figures(targets, "--sample-weight", "weights.npy")
    kept = ~SKIPPED & (WEIGHTS > 0)
    true, given, by = LABELS[kept], scores[kept].argmax(1), {"sample_weight": WEIGHTS[kept]}
    expected = {
        "rows": kept.sum(),
        "accuracy": metrics.accuracy_score(true, given, **by),
        "balanced_accuracy": metrics.balanced_accuracy_score(true, given, **by),
        "log_loss": metrics.log_loss(true, softmax(4 * scores[kept], 1), **by),
        "majority_share": np.bincount(true, WEIGHTS[kept]).max() / WEIGHTS[kept].sum(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-10)
    recall = metrics.recall_score(true, given, average=None, **by)
    assert column(found["classes"], "recall") == pytest.approx(recall, rel=1e-10)
    shown = evaluate(targets, "--sample-weight", "weights.npy").out
    assert re.search(f"balanced accuracy +{expected['balanced_accuracy']:.2%}", shown)


@pytest.mark.parametrize("labels", [(0, 1, 2), ("0", "1", "2")])
def test_labels_are_read_as_the_head_needs_them(labels):
    classifier(labels)
    some = np.where(SKIPPED, -100, LABELS)
    expected = figures(saved("some.npy", some))
    assert (expected["rows"], expected["unseen_rows"]) == ((~SKIPPED).sum(), 0)
    assert figures(saved("floats.npy", some.astype(np.float32))) == expected
    assert figures(saved("text.parquet", {"y": some.astype(str)})) == expected
    assert figures(saved("plain.txt", some)) == expected
    if labels[0] == 0:
        np.savetxt("savetxt.txt", some)
        assert figures("savetxt.txt") == expected


def test_a_label_that_the_head_never_saw_is_wrong():
    _, scores = classifier(NAMES.tolist())
    targets = np.where(SKIPPED, "new", NAMES[LABELS])
    found, given = figures(saved("more.txt", targets)), NAMES[scores.argmax(1)]
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(targets, given))
    balanced = metrics.balanced_accuracy_score(targets, given)
    assert found["balanced_accuracy"] == pytest.approx(balanced)
    loss = metrics.log_loss(LABELS[~SKIPPED], softmax(4 * scores[~SKIPPED], 1))
    assert found["log_loss"] == pytest.approx(loss)
    said = evaluate("more.txt").succeeded()
    assert f"never saw 'new': {SKIPPED.sum()} of 1,500 rows count as wrong" in said.err
    assert all(name in said.out for name in NAMES)


def test_a_class_with_no_rows_has_no_recall():
    _, scores = classifier()
    found = figures(saved("two.npy", np.where(LABELS == 1, -100, LABELS)))
    recall = [np.mean(scores[label == LABELS].argmax(1) == label) for label in (0, 2)]
    assert column(found["classes"], "recall") == pytest.approx([recall[0], None, recall[1]])
    assert found["balanced_accuracy"] == pytest.approx(np.mean(recall))


def test_a_head_with_no_scale_has_no_log_loss_or_probabilities():
    classifier(logit_scale=None)
    assert figures("labels.npy")["log_loss"] is None
    assert "there is no log-loss" in evaluate("labels.npy").succeeded().err
    transform("p.npy", "--probabilities").refused("gives no probabilities")
    assert not Path("p.npy").exists()


def test_a_regressor_is_evaluated_as_scikit_learn_would():
    targets = np.c_[VALUES.round() + np.array([0, 0, 1e9]), np.full(1500, 7)]
    _, scores = made_head(targets + np.array([0, 0, 0, 1]))
    found = figures(saved("whole.npy", targets.astype(np.int64)), "--sample-weight", "weights.npy")
    each = metrics.r2_score(targets[:, :3], scores[:, :3], sample_weight=WEIGHTS, multioutput=None)
    assert column(found["targets"], "r2")[3] == 0  # the constant, which the head misses
    assert found["r2"] == pytest.approx(each * 3 / 4, rel=1e-7)
    first = metrics.r2_score(targets[:, 0], scores[:, 0], sample_weight=WEIGHTS)
    assert found["targets"][0]["r2"] == pytest.approx(first, rel=1e-10)
    evaluate("values.npy").refused("the head gives 4 targets, but there are 3 for each row")


def test_flags_are_evaluated_as_scikit_learn_would():
    _, scores = tagger()
    np.savetxt("flags.txt", FLAGS, "%d", ",")
    found, by = figures("flags.txt", "--sample-weight", "weights.npy"), {"sample_weight": WEIGHTS}
    exact = metrics.accuracy_score(FLAGS, scores > 0, **by)
    assert found["exact_match_accuracy"] == pytest.approx(exact)
    for true, own, each in zip(FLAGS.T, scores.T, found["labels"], strict=True):
        for name in ("accuracy", "precision", "recall", "f1"):
            judge = getattr(metrics, f"{name}_score")
            assert each[name] == pytest.approx(judge(true, own > 0, **by))
        assert each["log_loss"] == pytest.approx(metrics.log_loss(true, expit(2 * own), **by))
    assert "exact-match accuracy" in evaluate("flags.npy").succeeded().out


def test_evaluate_names_what_does_not_fit():
    classifier()
    evaluate(saved("few.npy", LABELS[1:])).refused("1,500 rows but 1,499 targets")
    evaluate(saved("half.npy", LABELS / 2)).refused("needs one integer or string label")
    evaluate(saved("none.txt", [-100] * 1500)).refused("no row counts")
    np.save("rows.npy", np.where(np.arange(1500)[:, None] == 1200, np.nan, FEATURES))
    evaluate("labels.npy").refused("rows.npy: row 1200 holds NaN")
    es.PCA(2).fit(FEATURES).result().save("head")
    evaluate("labels.npy").refused("no head named 'data'")
