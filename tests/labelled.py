"""Rows with labels, and the check of a head that `fit-head` makes from them."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge, RidgeClassifier

from tests import truth
from tests.head_commands import assert_fitted
from tests.processes import call

RANDOM = np.random.default_rng(0)
ROWS, NUMBERS = (np.asarray(part) for part in truth.blobs(120, 5, classes=3, noise=2.0))
ORDER = RANDOM.permutation(120)
ROWS, NUMBERS = ROWS.astype(np.float64)[ORDER], NUMBERS[ORDER]
WORDS, IDS = np.array(["cat", "dog", "été"])[NUMBERS], np.arange(7000, 7120)
WEIGHTS, VALUES = RANDOM.integers(1, 9, 120) / 4, (ROWS @ RANDOM.normal(size=5)).round(2)
FRAME = pd.DataFrame({"id": IDS, "label": WORDS, "w": WEIGHTS, "v": list(ROWS)})
GAPS, ALL = np.arange(120) % 10 == 3, np.ones(120, bool)


def text(name, values, above="", end="\n", below=""):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes((above + "".join(f"{v}{end}" for v in values) + below).encode())
    return name


def fit(flags):
    words = ["" if word == "''" else word for word in flags.split()]
    return call("fit-head", *words, "--ridge", 3, "--out", "head")


def fits(flags, targets=WORDS, kept=ALL, weights=None, **options):
    """It gives scikit-learn's head of the rows that are kept. Returns the closing line."""
    said = fit(flags).succeeded().err
    judge = (Ridge if targets.dtype.kind == "f" else RidgeClassifier)(3, **options)
    judge.fit(ROWS[kept], targets[kept], None if weights is None else weights[kept])
    assert assert_fitted(judge).count == kept.sum()
    return said


def parts(rows, labels, sizes=(60, 60)):
    """Files of rows in F/ and of their labels in L/, under these names."""
    Path("F").mkdir(exist_ok=True)
    ends = np.cumsum(sizes)[:-1]
    for name, own in zip(rows.split(), np.split(ROWS, ends), strict=True):
        np.save(f"F/{name}.npy", own)
    for name, own in zip(labels.split(), np.split(WORDS, ends), strict=True):
        text(f"L/{name}.txt", own, "label\n")
