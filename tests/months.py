"""A year of rows that drift, for the tests of merging."""

from functools import cache

import numpy as np


@cache
def drifting(width, count=1200, power=1.0):
    """Twelve float32 arrays, of growing length. Their axes turn and their mean moves each month."""
    generator = np.random.default_rng(width)
    spread, mean, months = np.arange(1.0, width + 1) ** (-power / 2), np.ones(width), []
    axes = np.linalg.qr(generator.standard_normal((width, width))).Q
    for month in range(12):
        axes = np.linalg.qr(axes + 0.3 * generator.standard_normal((width, width)) / width**0.5).Q
        mean = mean + 0.02 * generator.standard_normal(width)
        codes = generator.standard_normal((count + 50 * month, width)) * spread
        months.append((codes @ axes.T + mean).astype(np.float32))
    return months


def labelled(month, rows):
    """Labels that depend on the rows. Each month lacks a class that others have."""
    classes = np.array([c for c in "abcde" if c != "abcde"[month % 5]])
    return classes[(rows[:, :4] - rows[:, :4].mean(0)).argmax(1)]


def one_hot(labels):
    return (labels[:, None] == np.unique(labels)).astype(float)
