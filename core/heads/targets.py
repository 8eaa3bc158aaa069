"""Class labels and regression targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError, OneClassError
from eigenstream.core.heads.settings import MAX_OUTPUTS, HeadSettings
from eigenstream.core.heads.settings import Label as Label
from eigenstream.core.transfers import to_device

IGNORED_LABEL = -100  # the label that torch's own losses skip


@dataclass(frozen=True)
class Classes:
    """One class a row, as an index into `labels`. It is on the CPU, to be counted at no wait.

    An index of −1 marks a row with no label, which is skipped.
    """

    labels: tuple[Label, ...]
    index: Tensor

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | Tensor) -> Classes:
        return Classes(self.labels, self.index[rows])

    def among(self, labels: Sequence[Label]) -> Tensor:
        """The same classes, as an index into a wider list of labels."""
        if labels == self.labels:
            return self.index
        place = {label: index for index, label in enumerate(labels)}
        return self.index.new_tensor([*(place[label] for label in self.labels), -1])[self.index]


Targets = Classes | Tensor  # or one row of regression targets a row


def classes_of(labels: NDArray[Any], weights: Tensor | None = None) -> Classes:
    """A label of −100 is no class, and neither is one whose rows all have no weight."""
    labels = labels.reshape(-1)
    counted = np.ones(len(labels), bool) if labels.dtype.kind in "Uub" else labels != IGNORED_LABEL
    if weights is not None and len(weights) == len(labels):
        counted &= weights.numpy() > 0
    index = np.full(len(labels), -1)
    distinct, index[counted] = np.unique(labels[counted], return_inverse=True)
    return Classes(tuple(distinct.tolist()), torch.from_numpy(index))


def united(*label_sets: Sequence[Label]) -> tuple[Label, ...]:
    """Every label once, sorted."""
    labels = set().union(*label_sets)
    at_most("the number of classes", len(labels), MAX_OUTPUTS)
    if len({isinstance(label, str) for label in labels}) > 1:
        raise InputError("the labels mix strings and numbers")
    return tuple(sorted(labels))


def relabelled(
    values: Tensor, old: Sequence[Label], new: Sequence[Label], *, start: int = 0, dim: int = 0
) -> Tensor:
    """Move the entries from `start` on, one for each old label, to their places among the new."""
    if old == new:
        return values
    place = {label: start + index for index, label in enumerate(new)}
    index = torch.tensor([*range(start), *map(place.get, old)], dtype=torch.long)
    shape = list(values.shape)
    shape[dim] = start + len(new)
    return values.new_zeros(shape).index_copy_(dim, to_device(index, values.device), values)


def target_columns(rows: Tensor, classes: Tensor, settings: HeadSettings, outputs: int) -> Tensor:
    """What is regressed on, for a sample's rows: one-hot classes, flags as ±1, or the targets."""
    if not settings.outputs:
        return (classes[:, None] == torch.arange(outputs, device=classes.device)).double()
    values = rows[:, settings.width :].double()
    return 2 * values - 1 if settings.multilabel else values


def refuse_one_class(labels: Sequence[Label]) -> None:
    if len(labels) == 1:
        raise OneClassError(f"every row is of one class, {labels[0]!r}; a classifier needs two")
