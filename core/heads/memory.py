"""What a worker remembers of its features and targets."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from eigenstream.core.ages import age_weight
from eigenstream.core.errors import InputError
from eigenstream.core.heads.result import Label, relabelled, united
from eigenstream.core.linalg.gram_schmidt import orthogonalise
from eigenstream.core.linalg.precision import (
    all_finite,
    finite_rows,
    precise,
    refuse_non_finite,
    working_type,
)
from eigenstream.core.linalg.products import new_rows
from eigenstream.core.subspace.covariance import Covariance
from eigenstream.core.subspace.settings import MAX_OUTPUTS, HeadSettings, at_most
from eigenstream.core.subspace.summary import Summary

_PIECE = 8192


@dataclass(frozen=True)
class Classes:
    """One class a row, as an index into `labels`."""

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
        return self.index.new_tensor([place[label] for label in self.labels])[self.index]


Targets = Classes | Tensor  # or one row of regression targets a row


@dataclass(frozen=True)
class Memory:
    """The summary of [features | targets], with a target column for each label.

    A condensed memory is exact. A selected one has no rows in its summary: it keeps `samples`.
    """

    summary: Summary
    labels: tuple[Label, ...] = ()
    samples: Tensor | None = None

    def relabelled(self, labels: tuple[Label, ...]) -> Memory:
        if labels == self.labels:
            return self
        summary, start = self.summary, self.summary.width - len(self.labels)

        def widen(values: Tensor, dim: int) -> Tensor:
            return relabelled(values, self.labels, labels, start=start, dim=dim)

        matrix = widen(summary.matrix, 1)
        matrix = widen(matrix, 0) if summary.dense else matrix
        samples = None if self.samples is None else widen(self.samples, 1)
        return Memory(replace(summary, mean=widen(summary.mean, 0), matrix=matrix), labels, samples)


def check_batch(features: Tensor, targets: Targets, settings: HeadSettings) -> None:
    if features.shape[1] != settings.width:
        raise InputError(f"the features have width {features.shape[1]}, not {settings.width}")
    if len(features) != len(targets):
        raise InputError(f"there are {len(features):,} rows but {len(targets):,} targets")
    outputs = targets.shape[1] if isinstance(targets, Tensor) else 0
    if outputs != settings.outputs:
        kinds = [f"{n} targets a row" if n else "class labels" for n in (outputs, settings.outputs)]
        raise InputError(f"got {kinds[0]}, not {kinds[1]} as before")
    if isinstance(targets, Tensor) and not all_finite(targets):
        row = int(finite_rows(targets).byte().argmin())
        raise InputError(f"the target of row {row} is NaN or infinite")
    refuse_non_finite(features)


def unit_samples(samples: Tensor, settings: HeadSettings) -> tuple[Tensor, Tensor]:
    """Each sample's features, with the intercept's column, at unit length; and its targets."""
    features, targets = samples[:, : settings.width], samples[:, settings.width :]
    if settings.intercept:
        scale = intercept_scale(samples, settings)
        features = torch.cat([features, features.new_full((len(features), 1), scale)], 1)
    inverse = features.norm(dim=1, keepdim=True).reciprocal().nan_to_num(posinf=0)
    return features * inverse, targets * inverse


def intercept_scale(samples: Tensor, settings: HeadSettings) -> float:
    """A typical feature's size, so that the intercept's column is neither lost nor dominant."""
    features = samples[:, : settings.width]
    return float(features.norm()) / math.sqrt(max(features.numel(), 1)) or 1.0


class Recorder:
    """Builds a `Memory` from batches. Like a condenser, it is snapshotted by `copy.copy`."""

    def __init__(self, settings: HeadSettings, memory: Memory | None = None) -> None:
        self.settings = settings
        self._adopt(memory or Memory(Summary.empty(settings.width + settings.outputs)))
        # The selected samples' places in [those kept before | the latest batch].
        self.picked = torch.zeros(0, dtype=torch.long)

    def _adopt(self, memory: Memory) -> None:
        self.labels, self.count = memory.labels, memory.summary.count
        self._selected = memory
        self._exact = Covariance(memory.summary.width, self.settings.half_life)
        self._exact.restore(memory.summary)

    def memory(self) -> Memory:
        if self.settings.memory == "selected":
            return self._selected
        return Memory(self._exact.summary(), self.labels)

    def aged(self, rows: int) -> Self:
        """A copy that has faded by other workers' rows."""
        after = copy.copy(self)
        after._exact = copy.copy(self._exact)
        after._exact.age(rows)
        return after

    @precise()
    def extended(self, features: Tensor, targets: Targets) -> Self:
        """A copy that has also seen this batch."""
        check_batch(features, targets, self.settings)
        after = copy.copy(self)
        if isinstance(targets, Classes) and not set(targets.labels) <= set(self.labels):
            labels = united(self.labels, targets.labels)
            at_most("the number of classes", len(labels), MAX_OUTPUTS)
            after._adopt(self.memory().relabelled(labels))
        after._exact = copy.copy(after._exact)
        after.picked = torch.arange(0 if (kept := after._selected.samples) is None else len(kept))
        before = len(after.picked)
        condensed = self.settings.memory == "condensed"
        size = max(_PIECE, (1 << 24) // features.shape[1]) if condensed else _PIECE
        for start in range(0, len(features), size):
            rows = after._joined(features[start : start + size], targets[start : start + size])
            if condensed:
                after._exact.absorb(rows)
            else:
                after._select(rows.double(), before + start)
        after.count += len(features)
        return after

    def refreshed(self, features: Tensor) -> Self:
        """A copy whose selected samples have these features, from a backbone that has moved."""
        after = copy.copy(self)
        if (samples := self._selected.samples) is not None:
            samples = torch.cat([features.to(samples), samples[:, self.settings.width :]], 1)
            after._selected = replace(self._selected, samples=samples)
        return after

    def _joined(self, features: Tensor, targets: Targets) -> Tensor:
        dtype, width = working_type(features.dtype), self.settings.width
        if isinstance(targets, Tensor):
            dtype = torch.promote_types(dtype, working_type(targets.dtype))
        rows = new_rows(features.new_empty(0, dtype=dtype), len(features), self._exact.width)
        rows[:, :width] = features
        if isinstance(targets, Tensor):
            rows[:, width:] = targets
            return rows
        rows[:, width:] = 0
        return rows.scatter_(1, width + targets.among(self.labels).to(rows.device)[:, None], 1)

    def _select(self, rows: Tensor, first: int) -> None:
        """Keep the samples that excite new directions. When tracking, the newest come first."""
        summary, kept = self._selected.summary, self._selected.samples
        fade = age_weight(len(rows), self.settings.half_life)
        weight = summary.weight * fade + len(rows)
        summary = replace(summary, count=summary.count + len(rows), weight=weight)
        places = torch.cat([self.picked, torch.arange(first, first + len(rows))])
        old = 0 if kept is None else len(kept)
        samples = rows if kept is None else torch.cat([kept.to(rows), rows])
        if self.settings.half_life or old < self.settings.width + self.settings.intercept:
            unit = unit_samples(samples, self.settings)[0]
            unit[:old] *= 1e-2 if self.settings.half_life else 1
            chosen = orthogonalise(unit, unit[:, :0]).picked
            kept, self.picked = samples[chosen], places[chosen.cpu()]
        self._selected = Memory(summary, self.labels, kept)
