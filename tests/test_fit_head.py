"""`fit-head` on row files, against scikit-learn."""

import re
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier

import eigenstream as es
from eigenstream.core.errors import InputError
from eigenstream.worker.tasks.head import HeadTask
from tests.head_commands import (
    FEATURES,
    FLAGS,
    LABELS,
    NAMES,
    SKIPPED,
    VALUES,
    WEIGHTS,
    assert_fitted,
    fit,
    saved,
    write_files,
)
from tests.processes import call, finish, start


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()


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
    assert "under 200 passes, the accuracy is the squared-loss head's" in said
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
    assert "warning: --class-weight names 2, which no row has at this site" in said


def with_one(value, values=WEIGHTS):
    return np.where(np.arange(1500) == 9, value, values.T).T


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("w.npy", with_one(-1), "w.npy: row 9 has a negative"),
        ("w.txt", with_one(np.nan), "row 9 .* has no weight"),
        ("w.npy", WEIGHTS[1:], "1,500 rows but 1,499 weights in w.npy"),
        ("w.npy", VALUES**2, "3 weights a row"),
        ("w.npy", 0 * WEIGHTS, "every sample weight is zero"),
        ("w.npy", LABELS == 2, "of one class, 2"),
        ("w.txt", [*WEIGHTS[1:], "heavy"], "has 'heavy', which is not a weight"),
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
        (LABELS, "--class-weight 3=2", "names 3, which is none of the labels '0', '1', '2'"),
        (LABELS, "--class-weight 0=1,1=2", "once for each class"),
        (LABELS, "--class-weight 1=2 --class-weight 1.0=3", "names 1 twice"),
        (LABELS, "--class-weight 1=-2", "class 1 has a negative"),
        (LABELS, "--class-weight 1", "LABEL=WEIGHT"),
        (LABELS, "--class-weight balanced --class-weight 1=2", "not both"),
        (LABELS, "--class-weight 0=0 --class-weight 1=0", "leave 1 of the classes"),
        (FLAGS[:, 0], "--class-weight 0=0 --class-weight 1=0", "leave 0 of the classes"),
        (LABELS, "--weight-column w", "no column 'w'"),
        (LABELS, "--weight-field w", "--weight-field goes with --model"),
        (LABELS, "--sample-weight weights.npy --memory selected", "takes no weights"),
        (LABELS, "--sample-weight weights.npy --out weights.npy", "both an input and the output"),
        (LABELS, "--task multi-label", "two or more flags a row"),
        (np.where(SKIPPED, -100, 4), "", "of one class, 4"),
        (VALUES, "--class-weight balanced", "one class label a row"),
        (FLAGS, "", "--task regress or multi-label"),
        (with_one(2, FLAGS), "--task multi-label", "row 9 has 2, which is not a flag"),
        (0 * FLAGS, "--task multi-label", "every row has the same flags"),
    ],
)
def test_bad_targets_and_class_weights_are_refused(targets, flags, message):
    fit(saved("y.npy", targets), *flags.split()).refused(message)
