"""Checking a probe against float64 ridge, on activations taken one unpadded sample at a time."""

import numpy as np
import torch

from tests import architectures, truth
from tests.models import recorded

RIDGE = 1e-3
LENGTHS = 6, 3, 5, 2, 6, 4  # as many samples as the longest has tokens, so a batch is square
POOLINGS = {"mean": lambda x: x.mean(0), "first": lambda x: x[0], "last": lambda x: x[-1]}


def texts(lengths=LENGTHS):
    return [architectures.text(length, None) for length in lengths]


def alone(model, name, samples, on="output"):
    """Each sample's rows."""
    module = model.get_submodule(name)
    return [recorded(module, lambda own=own: model(**own), on) for own in samples]


def pooled(samples, pool):
    return torch.stack([POOLINGS[pool](rows) for rows in samples])


def assert_is_ridge(head, rows, targets, tolerance=2e-3):
    """Numbers in floating point are regression targets or flags, and any others are labels."""
    targets = np.asarray(targets)
    if targets.dtype.kind != "f":
        assert head.labels == tuple(np.unique(targets).tolist())
        targets = targets[:, None] == np.array(head.labels)
    targets = targets.reshape(len(rows), -1).astype(float)
    targets = 2 * targets - 1 if head.multilabel else targets
    weight, bias = truth.ridge(rows, targets, RIDGE)
    assert head.count == len(rows)
    np.testing.assert_allclose(head.bias, bias, atol=tolerance * np.abs(weight).max())
    np.testing.assert_allclose(head.mean, truth.wide(rows).mean(0), atol=1e-5)
    np.testing.assert_allclose(head.weight, weight, atol=tolerance * np.abs(weight).max())
