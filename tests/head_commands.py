"""Rows and targets for the commands that fit, score and use heads, and ways to run those."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import eigenstream as es
from eigenstream.core.heads.result import Head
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


def write_files():
    """Into the current folder."""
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


def with_class_label(name, columns, names):
    """As Hugging Face's `datasets` saves a ClassLabel, which is the column `label`."""
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps(features)}), name)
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


def transform(out, *flags, rows="rows.npy"):
    return call("transform", "head", rows, "--out", out, *flags)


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
