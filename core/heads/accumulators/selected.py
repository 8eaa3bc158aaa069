"""The selected memory."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.accumulators.base import PIECE_ROWS, HeadAccumulator
from eigenstream.core.heads.batches import counted, parts_of
from eigenstream.core.heads.memory import exciting
from eigenstream.core.heads.validation.sample import Sample
from eigenstream.core.method import age_weight
from eigenstream.core.transfers import to_device

if TYPE_CHECKING:
    from eigenstream.core.heads.live import LiveHead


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
                sample = self._sampled(sample, counted(replace(piece, weights=rest)))
            start += len(piece.rows)
        weight = memory.weight * age_weight(count, settings.half_life) + count
        summary = replace(memory.summary, count=memory.count + count, weight=weight)
        self._memory = replace(memory, summary=summary, samples=kept, validation=sample)
