"""Class labels and regression targets, and the checks on a batch of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError
from eigenstream.core.heads.settings import MAX_OUTPUTS, HeadSettings
from eigenstream.core.heads.settings import Label as Label
from eigenstream.core.linalg.precision import finite_rows, refuse_non_finite, working_type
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


def surely_finite(rows: Tensor) -> Tensor:
    """A mask of the rows whose sums are finite. It is quick, but leaves out any that overflow."""
    return rows.sum(1, dtype=working_type(rows.dtype)).isfinite()


def check_batch(batch: Batch, settings: HeadSettings) -> None:
    """Refuse a batch that does not fit. Unless it is known to be finite, that takes one wait."""
    features, targets = batch.rows, batch.targets
    if features.shape[1] != settings.width:
        raise InputError(f"the features have width {features.shape[1]}, not {settings.width}")
    if len(features) != len(targets):
        raise InputError(f"there are {len(features):,} rows but {len(targets):,} targets")
    outputs = targets.shape[1] if isinstance(targets, Tensor) else 0
    if outputs != settings.outputs:
        kinds = [f"{n} targets a row" if n else "class labels" for n in (outputs, settings.outputs)]
        raise InputError(f"got {kinds[0]}, not {kinds[1]} as before")
    if not batch.finite:
        _check_finite(features, targets)


def _check_finite(features: Tensor, targets: Targets) -> None:
    sure = surely_finite(features)
    if isinstance(targets, Tensor):
        sure &= to_device(surely_finite(targets), sure.device)
    if sure.all():
        return
    if isinstance(targets, Tensor) and not (finite := finite_rows(targets)).all():
        raise InputError(f"the target of row {int(finite.byte().argmin())} is NaN or infinite")
    refuse_non_finite(features)
