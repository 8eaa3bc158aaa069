"""What every memory of a head does with a batch."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.checks import at_most
from eigenstream.core.devices import moved
from eigenstream.core.heads.batches import check_batch, counted, reweighted
from eigenstream.core.heads.class_weights import check_kind
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.gradient import batch_rows
from eigenstream.core.heads.targets import Classes, Label, united
from eigenstream.core.heads.validation.repeats import crowding_in
from eigenstream.core.heads.validation.sample import SIZE, Sample, extended
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.linalg.products import new_rows
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.transfers import to_device

if TYPE_CHECKING:
    from eigenstream.core.heads.live import LiveHead

HOLD = 1024  # rows to gather before summing them, as each sum costs some passes over the memory
PIECE_ROWS = 8192  # at a time, since rows are copied to be joined with their targets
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
        if not settings.private:
            return memory
        sample, classes = memory.validation.known(), len(memory.labels)
        crowding = crowding_in(sample, memory.count, settings.width, classes)
        return replace(memory, withholds=True, crowding=min(crowding, SIZE))

    def restore(self, statistics: Memory) -> None:
        sample = statistics.validation.widened(self.settings.width + self.settings.outputs)
        self._memory, self.count = replace(statistics, validation=sample), statistics.count

    @property
    def lacks_sampled_rows(self) -> bool:
        """Whether it was restored from a memory that had withheld them."""
        return not self._memory.validation.rows[:, :1].isfinite().all()

    def sampler(self) -> HeadAccumulator:
        """An empty memory that would sample the same rows, at the least cost."""
        return _Sampler(self.settings)

    @isolated()
    def regain_sample(self, sampler: HeadAccumulator) -> None:
        """From a `sampler` that has been given all of this memory's rows again."""
        memory, sample = self.glance(), sampler.glance().validation
        sample = moved(sample.relabelled(sampler.labels, self.labels), memory.summary.mean.device)
        self.restore(replace(memory, validation=sample))

    def _add(self, batch: Batch, live: LiveHead | None) -> None:
        check_batch(batch, self.settings)
        if isinstance(batch.targets, Classes) and not set(batch.targets.labels) <= set(self.labels):
            labels = united(self.labels, batch.targets.labels)
            check_kind(self.settings.class_weight, labels)
            apart = (
                len(labels) * self.settings.width**2 * (self.settings.class_weight == "balanced")
            )
            at_most("to balance them, the classes times the width squared", apart, _MOST_BY_CLASS)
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
        if isinstance(targets, Classes):
            targets = Classes(self.labels, targets.among(self.labels))
        faded = reweighted(Batch(batch.rows, targets, weights=batch.weights), age_weights)
        return extended(before, faded, age_weights, len(self.labels))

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


class _Sampler(HeadAccumulator):
    """Remembers nothing but the sample."""

    def fade(self, rows: int) -> None:
        """A fit's head has no half-life."""

    def _take(self, batch: Batch, live: LiveHead | None) -> None:
        sample = self._sampled(self._memory.validation, batch)
        self._memory = replace(self._memory, validation=sample)
