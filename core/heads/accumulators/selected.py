"""The selected memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.accumulators.base import HOLD, PIECE_ROWS, HeadAccumulator
from eigenstream.core.heads.batches import concatenated, copied, counted, parts_of
from eigenstream.core.heads.memory import Memory, exciting
from eigenstream.core.heads.validation.sample import Sample
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.method import age_weight
from eigenstream.core.transfers import to_device

if TYPE_CHECKING:
    from eigenstream.core.heads.live import LiveHead


class SelectedMemory(HeadAccumulator):
    """Keeps only the samples that excite new directions. When tracking, the newest come first."""

    picked: Tensor  # the samples' places in [those kept before | the latest batch], on the CPU

    _unselected: Sequence[Batch] = ()  # rows to be sampled. As a list, they stay where they are.

    def glance(self) -> Memory:
        if not self._unselected:
            return self._memory
        with isolated():
            rows = concatenated(self._unselected, self.labels, self.device)
            return replace(self._memory, validation=self._sampled(self._memory.validation, rows))

    def restore(self, statistics: Memory) -> None:
        super().restore(statistics)
        self._unselected = []

    def sampler(self) -> HeadAccumulator:
        """Only by selecting again can it tell which rows were left."""
        return SelectedMemory(self.settings)

    def fade(self, rows: int) -> None:
        """Samples are replaced, and not weighed."""

    def refresh(self, features: Tensor) -> None:
        """Give the samples these features, from a backbone that has moved."""
        if (samples := self._memory.samples) is not None:
            samples = torch.cat([features.to(samples), samples[:, self.settings.width :]], 1)
            self._memory = replace(self._memory, samples=samples, validation=Sample.empty())
            self._unselected = []

    def _take(self, batch: Batch, live: LiveHead | None) -> None:
        settings, memory = self.settings, self._memory
        kept, count = memory.samples, len(batch.rows)
        start = 0 if kept is None else len(kept)
        self.picked = torch.arange(start)
        for piece in parts_of(batch, PIECE_ROWS):
            old = len(self.picked)
            rest = torch.ones(len(piece.rows), dtype=torch.float64, device="cpu")
            if settings.half_life or old < settings.width + settings.intercept:
                rows = self._joined(piece).double()
                samples = rows if kept is None else torch.cat([kept, rows])
                places = torch.cat([self.picked, start + torch.arange(len(rows))])
                chosen = exciting(samples, settings, stale=old if settings.half_life else 0)
                kept, self.picked = samples[to_device(chosen, samples.device)], places[chosen]
                rest[chosen[chosen >= old] - old] = 0
            if rest.any() and not settings.half_life:  # these rows will never train the head
                self._set_aside(counted(replace(piece, weights=rest)))
            start += len(piece.rows)
        weight = memory.weight * age_weight(count, settings.half_life) + count
        summary = replace(memory.summary, count=memory.count + count, weight=weight)
        self._memory = replace(self._memory, summary=summary, samples=kept)

    def _set_aside(self, batch: Batch) -> None:
        self._unselected = [*self._unselected, copied(batch)]
        if sum(len(each.rows) for each in self._unselected) >= HOLD:
            self._memory, self._unselected = self.glance(), []
