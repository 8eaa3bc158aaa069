"""A worker's side of a head: one accumulator for each kind of `Memory`."""

from __future__ import annotations

import copy
from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.heads.cross_entropy import batch_rows, head_gradient, representative
from eigenstream.core.heads.memory import Memory, exciting
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Classes, Label, Targets, check_batch, united
from eigenstream.core.linalg.precision import working_type
from eigenstream.core.linalg.products import new_rows
from eigenstream.core.method import age_weight
from eigenstream.core.subspace.covariance import Covariance
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.transfers import to_device

if TYPE_CHECKING:
    from eigenstream.core.heads.solver import LiveHead

_PIECE_ROWS, _PIECE_VALUES = 8192, 1 << 24  # the joined rows are a copy, of 64 MB at a time
_WARM_UP = 2  # rows for each feature before the memory can be trusted to whiten a gradient


class HeadAccumulator(Accumulator[Memory]):
    """Checks a batch, gives each new label a column, and joins the features to their targets."""

    labels: tuple[Label, ...]

    def __init__(self, settings: HeadSettings) -> None:
        self.settings = settings
        self.restore(Memory(Summary.empty(settings.width + settings.outputs)))

    def outgrown(self, count: int) -> bool:
        """Whether a solver that was built from `count` of its rows is worth building again.

        That takes 3% more rows, and half as many as there are features. While gradients keep the
        head current, the memory only whitens them, and can wait for 25% more.
        """
        settings, span = self.settings, min(count, self.settings.half_life or count)
        guided = self.gradient and self.count - self.gradient.count < 2 * batch_rows(settings.width)
        wanted = span / 4 if guided else max(span / 32, min(span, settings.width) / 2)
        return self.count - count > wanted

    def _add(self, batch: Batch, live: LiveHead | None) -> None:
        features, targets = batch.rows, batch.targets
        check_batch(batch, self.settings)
        if isinstance(targets, Classes) and not set(targets.labels) <= set(self.labels):
            self.restore(self.snapshot().relabelled(united(self.labels, targets.labels)))
        self._take(features, targets)
        self.count += len(features)

    @abstractmethod
    def _take(self, features: Tensor, targets: Targets) -> None:
        """Remember a batch that has passed the checks."""

    def _joined(self, features: Tensor, targets: Targets) -> Tensor:
        dtype, width = working_type(features.dtype), self.settings.width
        if isinstance(targets, Tensor):
            dtype = torch.promote_types(dtype, working_type(targets.dtype))
        columns = width + self.settings.outputs + len(self.labels)
        rows = new_rows(features.new_empty(0, dtype=dtype), len(features), columns)
        rows[:, :width] = features
        if isinstance(targets, Tensor):
            rows[:, width:] = to_device(targets, rows.device)
            return rows
        rows[:, width:] = 0
        places = to_device(width + targets.among(self.labels), rows.device)
        return rows.scatter_(1, places[:, None], 1)


class CondensedMemory(HeadAccumulator):
    """Keeps the exact covariance of [features | targets], which is all that ridge needs."""

    _sums: Covariance

    def fade(self, rows: int) -> None:
        self._sums = copy.copy(self._sums)
        self._sums.fade(rows)

    def snapshot(self) -> Memory:
        return Memory(self._sums.snapshot(), self.labels)

    def restore(self, statistics: Memory) -> None:
        self.labels, self.count = statistics.labels, statistics.count
        self._sums = Covariance(statistics.summary.width, self.settings.half_life)
        self._sums.restore(statistics.summary)

    def _take(self, features: Tensor, targets: Targets) -> None:
        self._sums = copy.copy(self._sums)
        size = max(_PIECE_ROWS, _PIECE_VALUES // features.shape[1])
        for own in (slice(start, start + size) for start in range(0, len(features), size)):
            self._sums.add(Batch(self._joined(features[own], targets[own]), finite=True))


class GradientMemory(CondensedMemory):
    """For cross-entropy: also takes gradients of batches that are a fair sample of the classes."""

    def __init__(self, settings: HeadSettings) -> None:
        super().__init__(settings)
        self._tally: dict[Label, float] = {}  # each class's weight so far
        self._batches: tuple[tuple[Tensor, Classes], ...] = ()  # too few rows for a gradient

    def _add(self, batch: Batch, live: LiveHead | None) -> None:
        super()._add(batch, live)
        features, classes, width = batch.rows, batch.targets, self.settings.width
        fade = age_weight(len(features), self.settings.half_life)
        counts = classes.index.bincount(minlength=len(classes.labels)).tolist()
        self._tally = {label: weight * fade for label, weight in self._tally.items()}
        for label, count in zip(classes.labels, counts, strict=True):
            self._tally[label] = self._tally.get(label, 0) + count
        share = min(self.count / max(live.iterate.count, 1), 1.0) if live else 1.0
        if len(features) + sum(len(held) for held, _ in self._batches) < batch_rows(width, share):
            self._batches = (*self._batches, (features.clone(), classes))
            return
        batches, self._batches = (*self._batches, (features, classes)), ()
        if live and live.iterate.count >= _WARM_UP * width:
            self._take_gradient(batches, live.iterate)

    def _take_gradient(self, batches: tuple[tuple[Tensor, Classes], ...], iterate: Head) -> None:
        labels = self.labels
        index = torch.cat([classes.among(labels).cpu() for _, classes in batches])
        shares = torch.tensor([self._tally.get(label, 0) for label in labels], dtype=torch.float64)
        fair = representative(index.bincount(minlength=len(labels)), shares / shares.sum())
        if fair and set(labels) <= set(iterate.labels):
            features = torch.cat([features for features, _ in batches])
            self.gradient = head_gradient(iterate, features, Classes(labels, index), self.count)


class SelectedMemory(HeadAccumulator):
    """Keeps only the samples that excite new directions. When tracking, the newest come first."""

    picked: Tensor  # the samples' places in [those kept before | the latest batch], on the CPU

    def fade(self, rows: int) -> None:
        """Samples are replaced, and not weighed."""

    def snapshot(self) -> Memory:
        return self._memory

    def restore(self, statistics: Memory) -> None:
        self._memory, self.labels, self.count = statistics, statistics.labels, statistics.count

    def refresh(self, features: Tensor) -> None:
        """Give the samples these features, from a backbone that has moved."""
        if (samples := self._memory.samples) is not None:
            samples = torch.cat([features.to(samples), samples[:, self.settings.width :]], 1)
            self._memory = replace(self._memory, samples=samples)

    def _take(self, features: Tensor, targets: Targets) -> None:
        settings, summary, kept = self.settings, self._memory.summary, self._memory.samples
        before = 0 if kept is None else len(kept)
        self.picked = torch.arange(before)
        for start in range(0, len(features), _PIECE_ROWS):
            own, old = slice(start, start + _PIECE_ROWS), len(self.picked)
            if settings.half_life or old < settings.width + settings.intercept:
                rows = self._joined(features[own], targets[own]).double()
                samples = rows if kept is None else torch.cat([kept, rows])
                places = torch.cat([self.picked, before + start + torch.arange(len(rows))])
                chosen = exciting(samples, settings, stale=old if settings.half_life else 0)
                kept, self.picked = samples[to_device(chosen, samples.device)], places[chosen]
        weight = summary.weight * age_weight(len(features), settings.half_life) + len(features)
        summary = replace(summary, count=summary.count + len(features), weight=weight)
        self._memory = Memory(summary, self.labels, kept)
