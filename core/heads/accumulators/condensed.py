"""The condensed memory."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.accumulators.base import HOLD, PIECE_ROWS, HeadAccumulator
from eigenstream.core.heads.batches import age_weights, concatenated, copied, parts_of, reweighted
from eigenstream.core.heads.class_weights import class_weights
from eigenstream.core.heads.memory import Memory, exact_summary
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.method import age_weight
from eigenstream.core.subspace.summary import Summary, pool, refuse_overflow
from eigenstream.core.subspace.weighted import selected

if TYPE_CHECKING:
    from eigenstream.core.heads.live import LiveHead

_PIECE_VALUES = 1 << 24  # that narrow rows may have in a piece: 64 MB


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
        size = max(PIECE_ROWS, _PIECE_VALUES // self.settings.width)
        end = self._clock + len(batch.rows)
        for piece in parts_of(batch, size):
            times = (
                torch.arange(len(piece.rows), dtype=torch.float64, device="cpu") + self._clock + 1
            )
            self._clock += len(piece.rows)
            if batch.at_once:
                times, self._clock = torch.full_like(times, end), end
            self._held_rows += len(piece.rows)
            ripe = self._held_rows >= HOLD
            self._held = (*self._held, _Held(piece if ripe else copied(piece), times))
            if ripe:
                self.settle()

    @property
    def unsettled(self) -> bool:
        return bool(self._held)

    def settle(self) -> None:
        self._memory, self._folded_at = self.glance(), self._clock
        self._held, self._held_rows = (), 0

    def _faded(self) -> Memory:
        memory = self._memory
        factor = age_weight(self._clock - self._folded_at, self.settings.half_life)
        if factor == 1:
            return memory
        by_class = tuple(part.faded(factor) for part in memory.by_class)
        summary, sample = memory.summary.faded(factor), memory.validation.faded(factor)
        return replace(memory, summary=summary, validation=sample, by_class=by_class)

    def _folded(self, memory: Memory, batch: Batch, times: Tensor) -> Memory:
        settings, half_life = self.settings, self.settings.half_life
        faded = age_weights(self._clock - times, half_life) if half_life else None
        memory = replace(memory, validation=self._sampled(memory.validation, batch, faded))
        batch = batch if faded is None else reweighted(batch, faded)
        if settings.class_weight == "balanced":
            return self._folded_by_class(memory, batch)
        if settings.class_weight:
            factors = class_weights(settings.class_weight, batch.targets.labels, ())
            batch = reweighted(batch, factors[batch.targets.index])
        return replace(memory, summary=_pooled(memory.summary, self._joined(batch), batch.weights))

    def _folded_by_class(self, memory: Memory, batch: Batch) -> Memory:
        """Their weights depend on rows that are yet to come, here and on other workers."""
        rows, index, weights = batch.rows, batch.targets.among(self.labels), batch.weights
        parts = list(memory.by_class) or [
            Summary.empty(rows.shape[1], rows.device) for _ in self.labels
        ]
        for place in index.unique().tolist():
            own = index == place
            own_weights = None if weights is None else weights[own]
            parts[place] = _pooled(parts[place], selected(rows, own), own_weights)
        count, weight = sum(p.count for p in parts), math.fsum(p.weight for p in parts)
        summary = replace(memory.summary, count=count, weight=weight)
        return replace(memory, summary=summary, by_class=tuple(parts))


def _pooled(before: Summary, rows: Tensor, weights: Tensor | None) -> Summary:
    new = exact_summary(rows, weights)
    refuse_overflow(new.variance, rows.dtype)
    return pool([before, new])
