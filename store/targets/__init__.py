"""Each row's label, flags or regression targets, and its weight.

`survey.read_targets` is the way in. It finds each file's `columns`, leaves `pairing` to say which
rows they belong to, and reads their `values` once, into a `spool` on disk.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from eigenstream.core.heads.targets import IGNORED_LABEL, Classes


def classes_of(labels: NDArray[Any], weights: torch.Tensor | None = None) -> Classes:
    """A label of −100 is no class, and neither is one whose rows all have no weight."""
    labels = labels.reshape(-1)
    counted = np.ones(len(labels), bool) if labels.dtype.kind in "Uub" else labels != IGNORED_LABEL
    if weights is not None and len(weights) == len(labels):
        counted &= weights.numpy() > 0
    index = np.full(len(labels), -1)
    distinct, index[counted] = np.unique(labels[counted], return_inverse=True)
    return Classes(tuple(distinct.tolist()), torch.from_numpy(index))
