"""One fit of several files, `merge` and `evaluate` agree on which spellings are one class."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import eigenstream as es
from tests import truth
from tests.head_commands import with_class_label
from tests.processes import call

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(3, size=1500)
FEATURES = RANDOM.normal(size=(1500, 8)) + RANDOM.normal(size=(3, 8))[LABELS] * 0.7
ROWS, CLASSES = FEATURES[:160], LABELS[:160]
FLAGS = "--target-column", "label", "--ridge", 2


class Coded(list):
    """The names of a ClassLabel, by code."""


class Text(list):
    """Labels in a CSV file."""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def halves(*spellings, flags=()):
    """Two files, each with its own summary and head."""
    files = []
    for stem, names, rows in zip("ab", spellings, (slice(80), slice(80, None)), strict=True):
        vectors, classes = ROWS[rows].tolist(), CLASSES[rows] % len(names)
        frame = pd.DataFrame({"v": vectors, "label": np.array(names)[classes]})
        files.append(file := f"{stem}.{'csv' if isinstance(names, Text) else 'parquet'}")
        if isinstance(names, Coded):
            codes = np.argsort(np.argsort(names))[classes] if stem == "b" else classes
            with_class_label(
                file, {"v": vectors, "label": codes}, sorted(names) if stem == "b" else names
            )
        else:
            getattr(frame, f"to_{file[2:]}")(file, index=False)
        outputs = "--summary", f"{stem}.sum", "--out", stem
        call("fit-head", file, *FLAGS, *flags, *outputs).succeeded()
    return files


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [
        (Coded("123"), [1, 2, 3], [1, 2, 3]),
        (Text([1, 2, 3]), Coded("123"), [1, 2, 3]),
        (Coded("xyz"), [0, 1, 2], [0, 1, 2]),
        (Coded("zxy"), Coded("zxy"), list("zxy")),
        (Coded("zxy"), Text("zxy"), list("zxy")),
        (["01", "10"], [1, 10], ["01", "10"]),
        ([False, True], Text(["False", "True"]), [0, 1]),
        (Text(["False", "True"]), Text(["false", "true"]), ["False", "True"]),
    ],
)
def test_two_spellings_of_the_same_classes(first, second, labels):
    files, hot = halves(first, second), np.eye(len(labels))[CLASSES % len(labels)]
    call("fit-head", *files, *FLAGS, "--out", "joint").succeeded()
    call("merge", "a.sum", "b.sum", "--out", "merged").succeeded()
    call("merge", "b.sum", "a.sum", "--out", "reversed").succeeded()
    for name in ("joint", "merged", "reversed"):
        head = es.load(name)["data"]
        assert head.labels == tuple(sorted(labels))
        weight = truth.ridge(ROWS, hot, 2)[0][np.argsort(labels)]
        np.testing.assert_allclose(head.weight, weight, rtol=0, atol=1e-9)
    weight, bias = truth.ridge(ROWS[:80], hot[:80], 2)
    right = (ROWS[80:] @ weight.T + bias).argmax(1) == hot[80:].argmax(1)
    said = call("evaluate", "a", files[1], *FLAGS[:2], "--json").succeeded()
    assert json.loads(said.out)["accuracy"] == pytest.approx(right.mean())


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (["cat", "dog"], ["cat ", "dog "], "'cat' and 'cat '"),
        (["\xe9", "x"], ["e\u0301", "x"], "xe9' and 'e"),
        (["01", "x"], ["1", "x"], "'01' and '1'"),
        (Coded("123"), [1, 2], "not plainly the codes or the names"),
        (Coded("xyz"), [1, 2, 3], "not plainly the codes or the names"),
    ],
)
def test_spellings_in_doubt_are_refused(first, second, message):
    files = halves(first, second)
    call("fit-head", *files, *FLAGS, "--out", "joint").refused(message)
    call("merge", "a.sum", "b.sum", "--out", "merged").refused(message)
    call("evaluate", "a", files[1], *FLAGS[:2]).refused(message)


def test_a_lookalike_may_be_another_class():
    files = halves(["cat", "dog"], ["Cat", "dog"])
    said = call("evaluate", "a", files[1], *FLAGS[:2], "--keep-label", "Cat").succeeded()
    assert "never saw 'Cat'" in said.err
    call("fit-head", *files, *FLAGS, "--task", "classify", "--out", "joint").succeeded()
    assert es.load("joint")["data"].labels == ("Cat", "cat", "dog")


def test_class_weights_follow_their_classes():
    halves(Coded("123"), [1, 2, 3], flags=("--class-weight", "1=3"))  # a code, and then a name
    call("merge", "a.sum", "b.sum", "--out", "merged").refused("differ in class weights")


def test_a_merged_classifier_is_calibrated_as_its_refusal_says():
    halves([0, 1, 2], [0, 1, 2])
    call("merge", "a.sum", "b.sum", "--out", "merged").succeeded()
    np.save("new.npy", FEATURES[160:])
    command, labels = ("transform", "merged", "new.npy", "--out", "s.npy"), LABELS[160:]
    call(*command, "--probabilities").refused("merge of summaries.* --scores")
    call(*command, "--scores").succeeded()
    scores = np.load("s.npy")
    found = LogisticRegression().fit(scores[:600], labels[:600]).predict_proba(scores[600:])
    direct = LogisticRegression().fit(ROWS, CLASSES).predict_proba(FEATURES[760:])
    assert log_loss(labels[600:], found) < log_loss(labels[600:], direct) + 0.05


def test_sites_cannot_mix_codes_with_numbers_that_may_be_names(served):
    first, second = halves(Coded("123"), [1, 2, 3])
    where = "--server", served[1], "--job", "job", "--expect", 2, "--wait", 0, "--out", "head"
    call("fit-head", first, *FLAGS, *where, "--site", "north").refused("waited")
    call("fit-head", second, *FLAGS, *where, "--site", "south").refused("a name or a code")
