"""The commands that fit, score, use and describe heads, against scikit-learn."""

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
import transformers as hf
from matplotlib.figure import Figure
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import eigenstream as es
from eigenstream.core.errors import InputError
from eigenstream.core.heads.result import Head
from eigenstream.launch import evaluation
from eigenstream.worker.tasks import batches
from eigenstream.worker.tasks.head import HeadTask
from eigenstream.worker.tasks.pretrained import Pretrained
from tests import truth
from tests.models import WORDS, gpt2, recorded, tokens
from tests.processes import call, finish, start
from tests.slow import place as place_and_push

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


def fit(targets, *flags):
    return call("fit-head", "rows.npy", "--targets", targets, "--out", "head", *flags)


def assert_fitted(judge, stream="data", tolerance=1e-8):
    """One-hot targets span half of `RidgeClassifier`'s −1 to 1, and so do their coefficients."""
    head = es.load("head")[stream]
    weight, bias = head.weight.numpy(), head.bias.numpy()
    if head.task == "classify":
        assert list(head.labels) == judge.classes_.tolist()
        weight, bias = 2 * weight, 2 * bias - 1
    np.testing.assert_allclose(weight, judge.coef_.reshape(weight.shape), 0, tolerance)
    np.testing.assert_allclose(bias, judge.intercept_, 0, tolerance)
    return head


@pytest.mark.parametrize("workers", [[], ["--workers", 5]])
def test_weights_give_scikit_learns_coefficients(workers):
    weighted = "--ridge", 30, *workers, "--sample-weight"
    fit("values.npy", *weighted, saved("w.txt", WEIGHTS)).succeeded()
    assert_fitted(Ridge(30).fit(FEATURES, VALUES, WEIGHTS))
    table = saved("all.parquet", {"name": NAMES[LABELS], "w": WEIGHTS})
    by_class = dict(zip(NAMES[:2].tolist(), (3, 0.25), strict=True))
    flags = [f"--class-weight={name}={weight}" for name, weight in by_class.items()]
    fit(table, "--target-column", "name", *weighted, table, "--weight-column=w", *flags).succeeded()
    assert_fitted(RidgeClassifier(30, class_weight=by_class).fit(FEATURES, NAMES[LABELS], WEIGHTS))


@pytest.mark.parametrize(
    ("labels", "flag", "by_class"),
    [(LABELS, "2=5", {2: 5}), (np.array(list("abc"))[LABELS], "balanced", "balanced")],
)
def test_labels_of_minus_100_are_skipped_in_text(labels, flag, by_class):
    skipped = SKIPPED | (np.arange(1500) < 400)
    targets = saved("y.txt", np.where(skipped, "-100", labels.astype(str)))
    fit(targets, "--ridge", 30, "--class-weight", flag).succeeded()
    judge = RidgeClassifier(30, class_weight=by_class).fit(FEATURES[~skipped], labels[~skipped])
    assert assert_fitted(judge).count == (~skipped).sum()


def test_multi_label_flags():
    said = fit("flags.npy", "--task", "multi-label", "--ridge", 30).succeeded().err
    assert assert_fitted(RidgeClassifier(30).fit(FEATURES, FLAGS)).labels == (0, 1, 2)
    assert "multi-label, 3 labels: held-out accuracy" in said


def test_a_fit_says_its_score_and_whether_it_converged():
    said, head = fit("labels.npy").succeeded().err, es.load("head")["data"]
    scores = f"{head.validation_score:.2%} (majority {head.majority_share:.2%})"
    assert f"classify, 3 classes: held-out accuracy {scores}" in said
    assert "warning" not in said
    said, head = fit("values.npy").succeeded().err, es.load("head")["data"]
    assert f"regress, 3 targets: held-out R² {head.validation_score:.4f};" in said
    said = fit("labels.npy", "--loss", "cross-entropy", "--passes", 2).succeeded().err
    gap = re.match("warning: the fit did not converge: its penalised loss is about (.*)%", said)
    assert float(gap[1]) == pytest.approx(100 * es.load("head")["data"].shortfall, rel=0.05)


@pytest.mark.parametrize("form", ["many.npy", "many.parquet"])
def test_cross_entropy_reads_rows_again_that_are_too_many_to_keep(form, monkeypatch):
    monkeypatch.setattr("eigenstream.worker.tasks.head._KEPT_BYTES", 0)
    saved(form, FEATURES if form.endswith("npy") else {"row": list(FEATURES)})
    flags = "--targets", "labels.npy", "--loss", "cross-entropy", "--ridge", 30, "--out", "head"
    call("fit-head", form, *flags).succeeded()
    head, peer = es.load("head")["data"], LogisticRegression(C=1 / 30, tol=1e-10)
    found = head.probabilities(head.scores(torch.from_numpy(FEATURES)))
    np.testing.assert_allclose(
        found, peer.fit(FEATURES, LABELS).predict_proba(FEATURES), atol=0.005
    )


def test_a_fit_that_resumes_on_a_server_is_scored_on_all_its_rows(served, monkeypatch):
    """The server holds no sampled row, so the worker finds them again."""
    flags = "labels.npy", "--ridge", 30, "--server", served[1]
    with monkeypatch.context() as patch:
        patch.setattr(HeadTask, "refine", mock.Mock(side_effect=InputError("stopped")))
        fit(*flags).refused("stopped")
    fit(*flags).succeeded()
    whole = es.MemoryClassifier(ridge=30).fit(FEATURES, LABELS).validation_score_
    assert es.load("head")["data"].validation_score == pytest.approx(whole)


def test_other_weights_make_another_job(served):
    flags = "labels.npy", "--ridge", 30, "--server", served[1]
    fit(*flags).succeeded()
    fit(*flags, "--class-weight", "1=4").succeeded()
    assert_fitted(RidgeClassifier(30, class_weight={1: 4}).fit(FEATURES, LABELS))
    table = saved("w.parquet", {"a": WEIGHTS, "b": WEIGHTS[::-1]})
    for name, weights in (("a", WEIGHTS), ("b", WEIGHTS[::-1])):
        fit(*flags, "--sample-weight", table, "--weight-column", name).succeeded()
        head = assert_fitted(RidgeClassifier(30).fit(FEATURES, LABELS, weights))
    assert head.validation_score > head.majority_share


def test_a_site_may_have_one_class_and_weigh_another_sites(served):
    def site(name, own):
        rows, targets = saved(f"{name}.npy", FEATURES[own]), saved(f"{name}.txt", LABELS[own])
        where = "--server", served[1], "--job", "both", "--expect", 2, "--site", name
        flags = "--ridge", 30, "--class-weight", "2=4", "--wait", 60, *where
        return "fit-head", rows, "--targets", targets, *flags

    other = start(*site("north", LABELS > 0), "--out", "theirs")
    said = call(*site("south", LABELS == 0), "--out", "head").succeeded().err
    finish(other).succeeded()
    assert_fitted(RidgeClassifier(30, class_weight={2: 4}).fit(FEATURES, LABELS))
    assert "warning: at this site, --class-weight names 2" in said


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
        ("w.npy", LABELS == 2, "of one class, 2"),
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
        (LABELS, "--class-weight 0=0 --class-weight 1=0", "of one class, 2"),
        (FLAGS[:, 0], "--class-weight 0=0 --class-weight 1=0", "every class weight is zero"),
        (LABELS, "--weight-column w", "needs --sample-weight"),
        (LABELS, "--weight-field w", "--weight-field goes with --model"),
        (LABELS, "--sample-weight weights.npy --memory selected", "takes no weights"),
        (LABELS, "--sample-weight weights.npy --out weights.npy", "both an input and the output"),
        (LABELS, "--task multi-label", "two or more flags a row"),
        (np.where(SKIPPED, -100, 4), "", "of one class, 4"),
        (VALUES, "--class-weight balanced", "one class label a row"),
        (FLAGS, "", "--task regress or multi-label"),
        (with_one(2, FLAGS), "--task multi-label", "row 9 has 2, not a flag"),
        (0 * FLAGS, "--task multi-label", "every row has the same flags"),
    ],
)
def test_bad_targets_and_class_weights_are_refused(targets, flags, message):
    fit(saved("y.npy", targets), *flags.split()).refused(message)


BOS, EOS = 1, 2
TEXTS = [(3 + tokens(2 + seed % 20, seed=seed) % 47).tolist() for seed in range(90)]
RECORDS = [
    {"text": " ".join(WORDS[i] for i in ids), "label": "abc"[ids[0] % 3], "w": 1 + ids[1] % 4}
    for ids in TEXTS
]
CLASSES, BY_RECORD = column(RECORDS, "label"), column(RECORDS, "w")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer puts markers around a text, and makes two tokens of `w3w4`."""
    gpt2().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    cuts = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split("w", "merged_with_next")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    markers = [("w1", BOS), ("w2", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("w1 $A w2", special_tokens=markers)
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def probe(model, records, *flags):
    if not isinstance(text := records, str):
        Path(text := "text.jsonl").write_text("\n".join(map(json.dumps, records)))
    source = "--model", model, "--text", text, "--layers", "h.*"
    return call("fit-head", *source, "--ridge", 0.01, "--out", "head", *flags)


def activations(sequences, layer=1):
    """Of each sequence run alone, between its markers."""
    body = gpt2().transformer
    runs = (lambda ids=ids: body(torch.tensor([[BOS, *ids, EOS]])) for ids in sequences)
    return [truth.wide(recorded(body.h[layer], run)) for run in runs]


def means(sequences=TEXTS, layer=1):
    return np.array([rows.mean(0) for rows in activations(sequences, layer)])


def assert_probed(judge, stream="h.1"):
    return assert_fitted(judge, stream, tolerance=1e-4)


def relabelled(labels):
    return [record | {"label": label} for record, label in zip(RECORDS, labels, strict=True)]


def test_a_long_document_gives_one_row(model, caplog):
    said = probe(model, RECORDS, "--seq-len", 16, "--weight-field", "w").succeeded().err
    for layer in (0, 1):
        rows = means([ids[:14] for ids in TEXTS], layer)
        head = assert_probed(RidgeClassifier(0.01).fit(rows, CLASSES, BY_RECORD), f"h.{layer}")
    assert head.count == 90
    assert f"truncated {sum(len(ids) > 14 for ids in TEXTS)} of the documents" in caplog.text
    assert "classify, 3 classes; 2 layers, best at h." in said
    assert {path.name for path in Path().iterdir() if path.suffix != ".npy"} == {
        "head",
        "text.jsonl",
    }


def test_documents_with_no_token_that_counts_are_reported(model, tmp_path, caplog):
    """This tokenizer erases a zero-width space, as BERT's does."""
    gpt2().save_pretrained(erasing := tmp_path / "erasing")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace("\u200b", "")
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(erasing)
    records = [*RECORDS, {"text": "\u200b", "label": "a"}, {"text": "w0", "label": "b"}]
    probe(erasing, records, *(f"--skip-token=w{i}" for i in range(3))).succeeded()
    rows = [own[1:-1].mean(0) for own in activations(TEXTS)]
    assert assert_probed(RidgeClassifier(0.01).fit(rows, CLASSES)).count == 90
    assert "left out 2 of the documents" in caplog.text


def test_workers_pool_parquet_records_through_a_server(model, served):
    labels = [len(ids) / 4 for ids in TEXTS]
    pq.write_table(pa.Table.from_pylist(relabelled(labels)), "text.parquet")
    probe(model, "text.parquet", "--pool=last", "--server", served[1]).succeeded()
    head = assert_probed(Ridge(0.01).fit(last := [own[-1] for own in activations(TEXTS)], labels))
    saved_first = es.MemoryRegressor(ridge=0.01).fit(np.array(last), labels).head_
    assert head.validation_score == pytest.approx(saved_first.validation_score, abs=1e-3)
    flags = "--pool=first", "--skip-first=1", "--server", served[1], "--workers", 2
    probe(model, "text.parquet", *flags).succeeded()
    assert_fitted(Ridge(0.01).fit([rows[1] for rows in activations(TEXTS)], labels), "h.1", 1e-3)


def test_a_words_label_goes_to_its_first_token(model, caplog):
    """Every third word has two tokens, and a long list goes on in a second sequence."""
    records, rows, labels = [], [], []
    for ids in TEXTS:
        firsts = [place for place in range(len(ids)) if place % 4 != 3]
        words = ["".join(WORDS[i] for i in word) for word in np.split(ids, firsts[1:])]
        tags = [-100 if ids[place] % 5 == 0 else "OBI"[ids[place] % 3] for place in firsts]
        records.append({"words": ["", *words], "tags": ["O", *tags]})
        pieces = activations([[7, *ids[first : first + 11]] for first in range(0, len(ids), 11)])
        own = np.concatenate([piece[2:-1] for piece in pieces])[firsts]
        rows += [row for row, tag in zip(own, tags, strict=True) if tag != -100]
        labels += [tag for tag in tags if tag != -100]
    flags = "--field", "words", "--label-field", "tags", "--seq-len", 14, "--prompt", "w7 "
    probe(model, records, *flags).succeeded()
    assert assert_probed(RidgeClassifier(0.01).fit(rows, labels)).count == len(rows)
    assert "left out 90 of the words" in caplog.text
    probe(model, records, *flags, "--pool", "mean").refused("--pool is for a label a document")
    records[4]["tags"].pop()
    probe(model, records, *flags).refused("text.jsonl: line 5 has 6 words but 5 labels")


def test_lists_of_names_are_flags(model):
    flags = np.array([[ids[0] % 2, ids[0] % 3 == 0, ids[1] % 2] for ids in TEXTS])
    judge = RidgeClassifier(0.01).fit(means(), flags)
    names = [np.array(list("xyz"))[row > 0].tolist()[::-1] for row in flags]
    for labels, expected in ((names, ("x", "y", "z")), (flags.tolist(), (0, 1, 2))):
        probe(model, relabelled(labels), "--task", "multi-label").succeeded()
        assert assert_probed(judge).labels == expected
        probe(model, relabelled(labels)).refused("line 1 has .*list.* --task multi-label")


@pytest.mark.parametrize("budget", [None, 400])
def test_classes_are_balanced_over_the_documents_that_are_read(model, budget):
    flags = ["--max-tokens", budget] if budget else []
    probe(model, RECORDS, "--class-weight", "balanced", *flags).succeeded()
    read = (np.cumsum([len(ids) + 2 for ids in TEXTS]) <= (budget or np.inf)).sum()
    judge = RidgeClassifier(0.01, class_weight="balanced")
    assert assert_probed(judge.fit(means(TEXTS[:read]), CLASSES[:read])).count == read


def test_each_layer_goes_through_its_own_basis(model):
    pq.write_table(pa.Table.from_pylist(RECORDS), "text.parquet")
    source = "--model", model, "--text", "text.parquet", "--rank", 5, "--out", "basis"
    call("fit", *source, "--layers", "h.*").succeeded()
    probe(model, RECORDS, "--basis", "basis").succeeded()
    codes = es.load("basis")["h.1"].transform(torch.tensor(rows := means()))
    head = assert_probed(judge := RidgeClassifier(0.01).fit(codes, CLASSES))
    np.testing.assert_array_equal(head.predict(rows), judge.predict(codes))
    call("fit", *source, "--layers", "h.0").succeeded()
    probe(model, RECORDS, "--basis", "basis").refused("--basis has 'h.0', but not 'h.1'")


def test_an_interrupted_probe_resumes(model, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_TOKENS", 200)
    run, sizes = Pretrained.run, []

    def failing_once(self, batch):
        sizes.append(len(batch))
        if len(sizes) == 5:
            raise OSError("the power failed")
        run(self, batch)

    monkeypatch.setattr(Pretrained, "run", failing_once)
    monkeypatch.setattr("eigenstream.worker.tasks.shards.Shard.place", place_and_push)
    probe(model, RECORDS).refused("the power failed")
    probe(model, "text.jsonl").succeeded()
    assert assert_probed(RidgeClassifier(0.01).fit(means(), CLASSES)).count == 90
    assert sum(sizes[1:4]) + sum(sizes[6:]) == 90  # each run begins with a trial


@pytest.mark.parametrize(
    ("label", "odd", "flags", "message"),
    [
        ("a", None, "", "text.jsonl: line 1 has no label under 'label'"),
        ("a", " ", "", "line 1 has ' ', which cannot be a label"),
        ("a", 3, "", "line 1 has a label that is an integer, but text.jsonl: line 2 has .* text"),
        (1, 0.5, "", "line 1 has a label that is a float, .* pass --task"),
        (1, 0.5, "--task classify", "line 1 has 0.5, which cannot be a label"),
        (1.0, 0.0, "", "floats, yet all are whole; pass --task"),
        ("a", "A ", "", "line 2 has 'a', and text.jsonl: line 1 has 'A '"),
        (0.5, float("nan"), "", "line 1 has nan"),
        ("a", -100, "", "of one class, 'a'"),
        ([0, 1, 1], [1, 0], "--task multi-label", "line 1 has 2 flags, but"),
        ([0, 1, 1], [1, 0, 2], "--task multi-label", "2 is no flag"),
        ("a", "b", "--label-field y", "no label under 'y'; see --label-field"),
        ("a", "b", "--weight-field text", "line 1 has a negative or unusable weight"),
        ("a", "b", "--class-weight c=2", "names 'c', but the classes are 'a', 'b'"),
        ("a", "b", "--max-tokens 5", "within --max-tokens has a single label"),
        ("a", "b", "--loss cross-entropy", "--model makes one"),
        ("a", "b", "--sample-weight weights.npy", "--sample-weight is for row files"),
    ],
)
def test_bad_records_and_flags_are_refused(model, label, odd, flags, message):
    probe(model, relabelled([odd, *[label] * 89]), *flags.split()).refused(message)
