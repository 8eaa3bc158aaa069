"""`fit-head` with weights and flags, `evaluate`, and `transform` and `show` for heads."""

import json
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from matplotlib.figure import Figure
from scipy.special import expit, softmax
from sklearn import metrics

import eigenstream as es
from eigenstream.core.heads.result import Head
from eigenstream.launch import evaluation
from tests import truth
from tests.processes import call

RANDOM = np.random.default_rng(0)
FEATURES, LABELS = truth.blobs(1500, 12, classes=3, noise=3.0)
FEATURES, LABELS = np.asarray(FEATURES, np.float64), np.asarray(LABELS)
NAMES = np.array(["[b]a, b[/i]", "x=1 y", r"$\nope$"])  # markup, separators and broken maths
WEIGHTS = RANDOM.exponential(size=1500) * (RANDOM.random(1500) > 0.1)
VALUES = FEATURES @ RANDOM.normal(size=(12, 3)) + RANDOM.normal(size=(1500, 3)) * [1, 5, 20]
FLAGS = (np.median(VALUES, 0) < VALUES).astype(np.int64)
SKIPPED = np.arange(1500) % 7 == 0


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation, "_PIECE_VALUES", 1)  # so that the rows come in three pieces
    arrays = {"rows": FEATURES, "labels": LABELS, "names": NAMES[LABELS], "weights": WEIGHTS}
    for name, array in (arrays | {"values": VALUES, "flags": FLAGS}).items():
        np.save(f"{name}.npy", array)


def saved(name, values):
    if name.endswith(".npy"):
        np.save(name, values)
    elif name.endswith(".txt"):
        Path(name).write_text("".join(f"{value}\n" for value in values))
    else:
        pq.write_table(pa.table(values), name)
    return name


def made_head(targets, **fields):
    """A head that no command fitted, saved as `head`, and its scores."""
    weight, bias = truth.ridge(FEATURES, targets, 1)
    tensors = map(torch.tensor, (weight, bias, FEATURES.mean(0)))
    es.Result({"data": (head := Head(*tensors, count=1500, **fields))}).save("head")
    return head, FEATURES @ weight.T + bias


def classifier(labels=(0, 1, 2), **fields):
    return made_head(np.eye(3)[LABELS], **{"labels": tuple(labels), "logit_scale": 4.0} | fields)


def tagger():
    return made_head(2 * FLAGS - 1, labels=(0, 1, 2), multilabel=True, logit_scale=2.0)


def evaluate(targets, *flags):
    return call("evaluate", "head", "rows.npy", "--targets", targets, *flags)


def figures(targets, *flags):
    return json.loads(evaluate(targets, *flags, "--json").succeeded().out)


def column(entries, name):
    return [entry[name] for entry in entries]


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
    evaluate("values.npy").refused("the head gives 4 targets, but values.npy has 3 a row")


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


def transform(out, *flags, rows="rows.npy"):
    return call("transform", "head", rows, "--out", out, *flags)


def test_probabilities_come_under_their_classes_names():
    _, scores = classifier(NAMES.tolist())
    expected = softmax(4 * scores, 1)
    said = transform("p.npy", "--probabilities").succeeded().err
    np.testing.assert_allclose(np.load("p.npy"), expected)
    assert json.dumps(NAMES.tolist()) in said
    rows = saved("rows.parquet", {"id": range(1500), NAMES[1]: list(FEATURES), "z": LABELS})
    for source, columns in {rows: ["id", *NAMES, "z"], "rows.npy": list(NAMES)}.items():
        transform("p.parquet", "--probabilities", rows=source).succeeded()
        found = pq.read_table("p.parquet").to_pydict()
        assert list(found) == columns
        np.testing.assert_allclose(np.transpose([found[name] for name in NAMES]), expected)
    saved(rows, {"v": list(FEATURES), NAMES[1]: LABELS})
    transform("p.parquet", "--probabilities", rows=rows).refused("already has a column named 'x=1")
    transform("p.npy", "--probabilities", "--scores").refused("neither --scores")
    made_head(VALUES)
    transform("p.npy", "--probabilities").refused("is a regressor")


def test_a_multi_label_head_writes_flags_or_their_probabilities():
    _, scores = tagger()
    transform("p.parquet").succeeded()
    assert pq.read_table("p.parquet")["prediction"].to_pylist() == (scores > 0).tolist()
    transform("p.npy", "--probabilities").succeeded()
    np.testing.assert_allclose(np.load("p.npy"), expit(2 * scores))


def show(*flags):
    return " ".join(call("show", "head", *flags).succeeded().out.split())


def test_show_gives_a_heads_score_or_says_that_it_has_none():
    classifier(NAMES.tolist(), validation_score=0.875, majority_share=0.5, shortfall=0.012)
    assert f"task classify classes 3: {', '.join(NAMES)}" in show()
    assert "held-out accuracy 87.50% majority share 50.00%" in show()
    assert "did not converge: its penalised loss is about 1.2% above the least" in show()
    made_head(VALUES, ridge=(0.5, 20.0, 300.0), standardised=True, validation_score=-0.25)
    assert "held-out R² -0.2500" in show()
    assert "ridge of each target 0.5, 20, 300 standardised yes" in show()
    head, _ = classifier()
    es.Result({"[/b]": head}).save("head")
    assert "held-out accuracy – majority share –" in show()
    assert "[/b]" in show()
    assert "converge" not in show()


def test_show_gives_layers_in_the_models_order_and_draws_them():
    head, _ = classifier(majority_share=0.4)
    scores = {"wte": 0.5, "h.10": 0.7, "h.2": 0.9, "h.3": None, NAMES[2]: 0.6}
    es.Result({n: replace(head, validation_score=s) for n, s in scores.items()}).save("head")
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
        shown = call("show", "head", "--plot", "depth.png").succeeded().out
    order = ["wte", "h.2", "h.3", "h.10", NAMES[2]]
    rows = [line.split() for line in shown.splitlines()[3:]]
    assert [row[0] for row in rows] == order
    assert [row for row in rows if "best" in row] == [
        ["h.2", "1,500", "12", "90.00%", "40.00%", "best"]
    ]
    (axes,) = save.call_args.args[0].axes
    assert [label.get_text() for label in axes.get_xticklabels()] == order
    drawn = [line.get_ydata() for line in axes.lines]
    np.testing.assert_array_equal(drawn, [[0.5, 0.9, np.nan, 0.7, 0.6], [0.4] * 5])
    es.Result({"a": head, "b": made_head(VALUES, validation_score=0.99)[0]}).save("head")
    assert "best" not in show("--plot", "unlike.png")


def fit(targets, *flags, runner=call):
    return runner("fit-head", "rows.npy", "--targets", targets, "--out", "head", *flags)


def with_one(value, values=WEIGHTS):
    return np.where(np.arange(1500) == 9, value, values.T).T


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("w.npy", with_one(-1), "w.npy: the sample weight of row 9 is negative"),
        ("w.txt", with_one(np.nan), "row 9 is NaN"),
        ("w.npy", WEIGHTS[1:], "1,500 rows but 1,499 weights in w.npy"),
        ("w.npy", VALUES**2, "3 weights a row"),
        ("w.npy", 0 * WEIGHTS, "every sample weight is zero"),
        ("w.npy", LABELS == 2, "a single class, 2"),
        ("w.txt", ["weight", *WEIGHTS], "has 'weight', which is not a weight"),
        ("w.txt", ["0,5"] * 1500, "decimal comma"),
        ("w.parquet", {"a": WEIGHTS, "b": WEIGHTS}, "--weight-column with one of a, b"),
        ("w.parquet", {"a": [None, *WEIGHTS[1:]]}, "row 0 has no weight"),
    ],
)
def test_bad_weights_are_refused(name, weights, message):
    fit("labels.npy", "--sample-weight", saved(name, weights)).refused(message)


@pytest.mark.parametrize(
    ("targets", "flags", "message"),
    [
        (LABELS, "--class-weight 3=2", "names 3, but the classes are '0', '1', '2'"),
        (LABELS, "--class-weight 0=1,1=2", "once for each class"),
        (LABELS, "--class-weight 1=2 --class-weight 1.0=3", "names 1 twice"),
        (LABELS, "--class-weight 1=-2", "class 1 has a negative"),
        (LABELS, "--class-weight 1", "LABEL=WEIGHT"),
        (LABELS, "--class-weight balanced --class-weight 1=2", "not both"),
        (LABELS, "--class-weight 0=0 --class-weight 1=0", "a single class, 2"),
        (LABELS, "--weight-column w", "needs --sample-weight"),
        (LABELS, "--sample-weight weights.npy --memory selected", "takes no weights"),
        (LABELS, "--sample-weight weights.npy --out weights.npy", "both an input and the output"),
        (LABELS, "--task multi-label", "two or more flags a row"),
        (np.where(SKIPPED, -100, 4), "", "a single class, 4"),
        (VALUES, "--class-weight balanced", "one class label a row"),
        (FLAGS, "", "--task regress or multi-label"),
        (with_one(2, FLAGS), "--task multi-label", "row 9 has 2, not a flag"),
        (0 * FLAGS, "--task multi-label", "every row has the same flags"),
    ],
)
def test_bad_targets_and_class_weights_are_refused(targets, flags, message):
    fit(saved("y.npy", targets), *flags.split()).refused(message)
