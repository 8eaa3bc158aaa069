"""A worker's side of a head: one accumulator for each kind of `Memory`."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.checks import at_most
from eigenstream.core.devices import mapped, moved
from eigenstream.core.heads.cross_entropy import batch_rows, head_gradient, representative
from eigenstream.core.heads.memory import Memory, exact_summary, exciting
from eigenstream.core.heads.repeats import find_repeats
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.sample import Sample, merged, sampled
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import (
    Classes,
    Label,
    check_batch,
    class_weights,
    concatenated,
    counted,
    parts_of,
    united,
)
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.linalg.products import new_rows
from eigenstream.core.method import age_weight
from eigenstream.core.subspace.summary import Summary, pool, refuse_overflow
from eigenstream.core.transfers import to_device

if TYPE_CHECKING:
    from eigenstream.core.heads.live import LiveHead

_HOLD = 1024  # rows to gather before summing them, as each sum costs some passes over the memory
_PIECE_ROWS, _PIECE_VALUES = 8192, 1 << 24  # the joined rows are a copy, of 64 MB at a time
_WARM_UP = 2  # rows for each feature before the memory can be trusted to whiten a gradient
_MOST_BY_CLASS = 1 << 28  # values in all the classes' covariances: 2 GB


class HeadAccumulator(Accumulator[Memory]):
    """Checks a batch, gives each new label a column, and samples rows to validate on."""

    _memory: Memory

    def __init__(self, settings: HeadSettings) -> None:
        self.settings = settings
        self.restore(Memory(Summary.empty(settings.width + settings.outputs)))

    @property
    def labels(self) -> tuple[Label, ...]:
        return self._memory.labels

    def outgrown(self, count: int) -> bool:
        """Whether a solver that was built from `count` of its rows is worth building again.

        That takes 3% more rows, and half as many as there are features. While gradients keep the
        head current, the memory only whitens them, and can wait for 25% more.
        """
        settings, span = self.settings, min(count, self.settings.half_life or count)
        guided = self.gradient and self.count - self.gradient.count < 2 * batch_rows(settings.width)
        wanted = span / 4 if guided else max(span / 32, min(span, settings.width) / 2)
        return self.count - count > wanted

    def glance(self) -> Memory:
        return self._memory

    @isolated()
    def snapshot(self) -> Memory:
        memory, settings = self.glance(), self.settings
        # Fewer rows than columns are their own summary, so they have nothing to withhold.
        shown = settings.memory == "condensed" and memory.count < settings.width
        if shown or not settings.private:
            return memory
        sample, classes = memory.validation.known(), len(memory.labels)
        crowding = find_repeats(sample, memory.count, settings.width, classes).crowding
        return replace(memory, withholds=True, crowding=crowding)

    def restore(self, statistics: Memory) -> None:
        sample = statistics.validation.widened(self.settings.width + self.settings.outputs)
        self._memory, self.count = replace(statistics, validation=sample), statistics.count

    @isolated()
    def resample(self, batches: Iterable[Batch]) -> bool:
        """Given all its rows again, regain any sampled ones that a restored memory had withheld."""
        self.settle()
        memory, sample = self._memory, Sample.empty()
        if self.settings.memory == "selected" or memory.validation.rows[:, :1].isfinite().all():
            return False
        for batch in map(counted, batches):
            sample = self._sampled(sample, batch) if len(batch.rows) else sample
        self._memory = replace(memory, validation=moved(sample, memory.summary.mean.device))
        return True

    def _add(self, batch: Batch, live: LiveHead | None) -> None:
        check_batch(batch, self.settings)
        if isinstance(targets := batch.targets, Classes) and not set(targets.labels) <= set(
            self.labels
        ):
            labels = united(self.labels, targets.labels)
            if self.settings.class_weight == "balanced":
                values = len(labels) * self.settings.width**2
                at_most(
                    "for balanced classes, their number times the width squared",
                    values,
                    _MOST_BY_CLASS,
                )
            self._memory = self._memory.relabelled(labels)
        batch = counted(batch)
        self.count += len(batch.rows)
        if len(batch.rows):
            self._take(batch, live)

    @abstractmethod
    def _take(self, batch: Batch, live: LiveHead | None) -> None:
        """Remember a batch that has passed the checks, and whose rows all count."""

    def _sampled(self, before: Sample, batch: Batch, age_weights: Tensor | None = None) -> Sample:
        ones = torch.ones(len(batch.rows), dtype=torch.float64, device="cpu")
        age_weights, targets = ones if age_weights is None else age_weights, batch.targets
        weights = age_weights if batch.weights is None else age_weights * batch.weights
        if isinstance(targets, Classes):
            targets = Classes(self.labels, targets.among(self.labels))
        new = sampled(batch.rows, targets, weights, age_weights, len(self.labels))
        return merged([before, new], len(self.labels))

    def _joined(self, batch: Batch) -> Tensor:
        features, targets, width = batch.rows, batch.targets, self.settings.width
        dtype = working_type(features.dtype)
        if isinstance(targets, Tensor):
            dtype = torch.promote_types(dtype, working_type(targets.dtype))
        columns = width + self.settings.outputs + len(self.labels)
        rows = new_rows(features.new_empty(0, dtype=dtype), len(features), columns)
        rows[:, :width] = features
        if isinstance(targets, Tensor):
            rows[:, width:] = to_device(targets, rows.device)
            if self.settings.multilabel:
                rows[:, width:].mul_(2).sub_(1)
            return rows
        rows[:, width:] = 0
        places = to_device(width + targets.among(self.labels), rows.device)
        return rows.scatter_(1, places[:, None], 1)


class _Held:
    """A batch that is yet to be summed, and the clock at each of its rows.

    It is no dataclass, so that its parts on the CPU stay there when the accumulator moves.
    """

    def __init__(self, batch: Batch, times: Tensor) -> None:
        self.batch, self.times = batch, times


class CondensedMemory(HeadAccumulator):
    """Keeps the exact covariance of [features | targets], which is all that ridge needs."""

    def fade(self, rows: int) -> None:
        self._clock += rows

    @isolated()
    def glance(self) -> Memory:
        memory = self._faded()
        if not self._held:
            return memory
        batch = concatenated([held.batch for held in self._held], self.labels, self.device)
        return self._folded(memory, batch, torch.cat([held.times for held in self._held]))

    def restore(self, statistics: Memory) -> None:
        super().restore(statistics)
        self._held: tuple[_Held, ...] = ()
        self._clock = self._folded_at = self._held_rows = 0  # rows, with other workers'

    def _take(self, batch: Batch, live: LiveHead | None) -> None:
        size = max(_PIECE_ROWS, _PIECE_VALUES // self.settings.width)
        end = self._clock + len(batch.rows)
        for piece in parts_of(batch, size):
            count, before = len(piece.rows), self._clock
            times = torch.arange(before + 1, before + count + 1, dtype=torch.float64, device="cpu")
            times, self._clock = (
                (times * 0 + end, end) if batch.at_once else (times, before + count)
            )
            self._held_rows += count
            ripe = self._held_rows >= _HOLD
            self._held = (*self._held, _Held(piece if ripe else _copied(piece), times))
            if ripe:
                self.settle()

    @property
    def unsettled(self) -> bool:
        return bool(self._held)

    def settle(self) -> None:
        self._memory, self._folded_at = self.glance(), self._clock
        self._held, self._held_rows = (), 0

    def _faded(self) -> Memory:
        memory, factor = (
            self._memory,
            age_weight(self._clock - self._folded_at, self.settings.half_life),
        )
        if factor == 1:
            return memory
        by_class = tuple(part.faded(factor) for part in memory.by_class)
        summary, sample = memory.summary.faded(factor), memory.validation.faded(factor)
        return replace(memory, summary=summary, validation=sample, by_class=by_class)

    def _folded(self, memory: Memory, batch: Batch, times: Tensor) -> Memory:
        settings, weights, ages = self.settings, batch.weights, None
        if settings.half_life:
            ages = torch.exp2((times - self._clock) / settings.half_life)
            weights = ages if weights is None else weights * ages
        memory = replace(memory, validation=self._sampled(memory.validation, batch, ages))
        if settings.class_weight == "balanced":
            return self._folded_by_class(memory, batch, weights)
        if settings.class_weight:
            factors = class_weights(settings.class_weight, batch.targets.labels, ())
            weights = factors[batch.targets.index] * (1 if weights is None else weights)
        return replace(memory, summary=_pooled(memory.summary, self._joined(batch), weights))

    def _folded_by_class(self, memory: Memory, batch: Batch, weights: Tensor | None) -> Memory:
        """Their weights depend on rows that are yet to come, here and on other workers."""
        rows, index = batch.rows, batch.targets.among(self.labels)
        parts = list(
            memory.by_class or [Summary.empty(rows.shape[1], rows.device)] * len(self.labels)
        )
        for place in index.unique().tolist():
            own = (index == place).nonzero()[:, 0]
            features = rows.index_select(0, to_device(own, rows.device))
            parts[place] = _pooled(
                parts[place], features, None if weights is None else weights[own]
            )
        count, weight = sum(p.count for p in parts), math.fsum(p.weight for p in parts)
        return replace(
            memory,
            summary=replace(memory.summary, count=count, weight=weight),
            by_class=tuple(parts),
        )


class GradientMemory(CondensedMemory):
    """For cross-entropy: also takes gradients of batches that are a fair sample of the classes."""

    def __init__(self, settings: HeadSettings) -> None:
        super().__init__(settings)
        self._tally: dict[Label, Tensor] = {}  # each class's rows and sample weight so far
        self._batches: list[Batch] = []  # too few rows for a gradient

    def _take(self, batch: Batch, live: LiveHead | None) -> None:
        super()._take(batch, live)
        if isinstance(classes := batch.targets, Classes):
            self._count_classes(classes, batch.weights)
        share = min(self.count / max(live.iterate.count, 1), 1.0) if live else 1.0
        if sum(len(each.rows) for each in (*self._batches, batch)) < batch_rows(
            self.settings.width, share
        ):
            self._batches = [*self._batches, _copied(batch)]
            return
        batches, self._batches = [*self._batches, batch], []
        if live and live.iterate.count >= _WARM_UP * self.settings.width:
            self._take_gradient(concatenated(batches, self.labels, self.device), live.iterate)

    def _count_classes(self, classes: Classes, weights: Tensor | None) -> None:
        fade, size = age_weight(len(classes), self.settings.half_life), len(classes.labels)
        found = (classes.index.bincount(each, size).double() for each in (None, weights))
        self._tally = {label: totals * fade for label, totals in self._tally.items()}
        for label, totals in zip(classes.labels, torch.stack(list(found), 1), strict=True):
            self._tally[label] = totals + self._tally.get(label, 0)

    def _take_gradient(self, batch: Batch, iterate: Head) -> None:
        totals: list[float] = []
        if isinstance(batch.targets, Classes):
            if not set(self.labels) <= set(iterate.labels):
                return
            none = torch.zeros(2, dtype=torch.float64, device="cpu")
            rows, weights = torch.stack([self._tally.get(each, none) for each in iterate.labels]).T
            found = batch.targets.among(iterate.labels).bincount(minlength=len(rows))
            if not representative(found, rows / rows.sum()):
                return
            totals = weights.tolist()
        factors = class_weights(self.settings.class_weight, iterate.labels, totals)
        self.gradient = head_gradient(iterate, batch, factors, self.count)


class SelectedMemory(HeadAccumulator):
    """Keeps only the samples that excite new directions. When tracking, the newest come first."""

    picked: Tensor  # the samples' places in [those kept before | the latest batch], on the CPU

    def fade(self, rows: int) -> None:
        """Samples are replaced, and not weighed."""

    def refresh(self, features: Tensor) -> None:
        """Give the samples these features, from a backbone that has moved."""
        if (samples := self._memory.samples) is not None:
            samples = torch.cat([features.to(samples), samples[:, self.settings.width :]], 1)
            self._memory = replace(self._memory, samples=samples, validation=Sample.empty())

    def _take(self, batch: Batch, live: LiveHead | None) -> None:
        settings, memory = self.settings, self._memory
        kept, sample, count = memory.samples, memory.validation, len(batch.rows)
        start = 0 if kept is None else len(kept)
        self.picked = torch.arange(start)
        for piece in parts_of(batch, _PIECE_ROWS):
            old, rest = (
                len(self.picked),
                torch.ones(len(piece.rows), dtype=torch.float64, device="cpu"),
            )
            if settings.half_life or old < settings.width + settings.intercept:
                rows = self._joined(piece).double()
                samples = rows if kept is None else torch.cat([kept, rows])
                places = torch.cat([self.picked, start + torch.arange(len(rows))])
                chosen = exciting(samples, settings, stale=old if settings.half_life else 0)
                kept, self.picked = samples[to_device(chosen, samples.device)], places[chosen]
                rest[chosen[chosen >= old] - old] = 0
            if rest.any() and not settings.half_life:  # these rows will never train the head
                sample = self._sampled(sample, counted(replace(piece, weights=rest)))
            start += len(piece.rows)
        weight = memory.weight * age_weight(count, settings.half_life) + count
        summary = replace(memory.summary, count=memory.count + count, weight=weight)
        self._memory = replace(memory, summary=summary, samples=kept, validation=sample)


def _copied(batch: Batch) -> Batch:
    """Its caller may overwrite any part of it."""
    copied: Batch = mapped(batch, Tensor.clone)
    return copied


def _pooled(before: Summary, rows: Tensor, weights: Tensor | None) -> Summary:
    new = exact_summary(rows, weights)
    refuse_overflow(new.variance, rows.dtype)
    return pool([before, new])
