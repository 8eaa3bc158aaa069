"""What the accumulators of a `Summary` share: batching, masks, weights, finite rows and fading."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.errors import InputError
from eigenstream.core.linalg.blocks import block_size
from eigenstream.core.linalg.precision import all_finite, finite_rows, isolated, working_type
from eigenstream.core.method import age_weight
from eigenstream.core.subspace.summary import Summary, refuse_overflow
from eigenstream.core.subspace.weighted import refuse_marked, selected, unusable, weighted_summary
from eigenstream.core.transfers import Reading

# Rows fade in spans of an eighth of a half-life, so each one's weight is within 2^(1/8) of its due.
_SPANS_PER_HALF_LIFE = 8
UNLIMITED = 2**62


@dataclass(frozen=True)
class _Unsettled:
    """A copy of a batch on a GPU, whose figures are on their way to the host."""

    rows: Tensor
    mask: Tensor | None
    work: Any  # from `_begin`
    figures: Reading  # the mask, and the figures from `_begin`

    def counted(self) -> tuple[Tensor, int, int]:
        """Which rows count, how many they are, and how many more would if they were finite."""
        mask, figures = self.figures.get()
        # In NumPy, since every hook comes here, and torch would wake its threads.
        marked = np.ones(len(self.rows), bool) if mask is None else mask.numpy()
        counted = marked
        if not figures.finite(marked):  # a length may only have overflowed
            counted = marked & finite_rows(self.rows.flatten(1)).numpy(force=True)
        count = int(np.count_nonzero(counted))
        return torch.from_numpy(counted), count, int(np.count_nonzero(marked)) - count


@dataclass(frozen=True)
class Figures:
    """What the host hears of a batch."""

    size: Tensor  # of each row. It is finite only if the row is.

    def finite(self, marked: NDArray[np.bool_]) -> bool:
        return bool(np.isfinite(self.size.double().numpy()[marked]).all())


class SummaryAccumulator(Accumulator[Summary]):
    """Holds small batches until there are `hold` rows, and cuts large ones into pieces.

    A forward's batch on a GPU is only begun in `add`. Whatever the host has to know of it is read
    in `settle`, by when the device has other work queued.

    A row with a weight counts as one row, and ages the others by one, unless that weight is zero.
    """

    # Of the held rows, once any batch has had weights. As an array, it stays on the host.
    _held_weights: NDArray[np.float64] | None = None

    def __init__(self, width: int, hold: int, half_life: float | None) -> None:
        self.width, self.half_life = width, half_life
        self._shuffled = False
        self._span = math.ceil(half_life / _SPANS_PER_HALF_LIFE) if half_life else UNLIMITED
        self._hold = min(hold, self._span)
        self._held: tuple[Tensor, ...] = ()
        self._counted = self._held_rows = self._held_age = 0
        self._unsettled: _Unsettled | None = None

    @property
    def count(self) -> int:  # type: ignore[override]
        return self._counted + (self._unsettled.counted()[1] if self._unsettled else 0)

    @property
    def unsettled(self) -> bool:
        return self._unsettled is not None

    def _add(self, batch: Batch, live: object) -> None:
        rows, mask = batch.rows, batch.mask
        if rows.shape[-1] != self.width:
            raise InputError(f"the rows have width {rows.shape[-1]}, not {self.width} as before")
        self.settle()
        self._shuffled, narrow = batch.shuffled, working_type(rows.dtype) == torch.float32
        if batch.weights is not None or self._held_weights is not None:
            self._add_weighted(batch)
        elif rows.is_cuda and narrow and batch.at_once and not batch.strict and len(rows):
            self._queue(rows, mask)
        else:
            self._absorb(rows if mask is None else rows[mask], batch.at_once, batch.finite)

    def _add_weighted(self, batch: Batch) -> None:
        rows, weights = batch.rows, batch.weights
        if self._held_weights is None:
            self._held_weights = np.ones(self._held_rows)
        if weights is None:
            weights = torch.ones(len(rows), dtype=torch.float64, device="cpu")
        if batch.mask is not None:
            weights = weights * batch.mask.cpu()
        kept = weights > 0
        if not batch.finite:
            dropped = unusable(rows, weights)
            if batch.strict:
                refuse_marked(dropped)
            kept, self.dropped = kept & ~dropped, self.dropped + int(dropped.sum())
        self._absorb(selected(rows, kept), batch.at_once, finite=True, weights=weights[kept])

    @isolated()
    def settle(self) -> None:
        if self._unsettled:  # on a copy, so that running out of memory loses nothing
            (settled := copy.copy(self))._settle(self._unsettled)
            self.__dict__ = vars(settled)

    def _settle(self, batch: _Unsettled) -> None:
        (counted, count, dropped), figures = batch.counted(), batch.figures.get()[1]
        self._unsettled, self.dropped = None, self.dropped + dropped
        if count and batch.work and not dropped and (verdict := self._judge(figures, count)):
            self._fade_by(count)
            self._finish(batch.rows, batch.mask, count, batch.work, verdict)
            self._counted += count
        elif count:
            self._absorb(selected(batch.rows, counted), at_once=True, finite=True)

    def fade(self, rows: int) -> None:
        if self.half_life is not None:
            self.settle()
            self._held_age += rows if self._held else 0
            if self._held_age >= self._span:
                self.flush()
            self._fade_by(rows)

    @isolated()
    def glance(self) -> Summary:
        if self._unsettled:
            (settled := copy.copy(self)).settle()
            return settled.glance()
        if not self._held:
            return self._summarise([])
        rows = torch.cat(self._held) if len(self._held) > 1 else self._held[0]
        weights = self._weights()
        held = Summary.of(rows) if weights is None else weighted_summary(rows, weights)
        refuse_overflow(held.variance, rows.dtype)
        return self._summarise([held])

    def snapshot(self) -> Summary:
        return self.glance()

    @isolated()
    def flush(self) -> None:
        """Work through the rows that are held."""
        if self._held:
            weights, rows = self._weights(), torch.cat(self._release())
            self._absorb(rows, at_once=True, finite=True, hold=False, weights=weights)

    def _weights(self) -> Tensor | None:
        return None if self._held_weights is None else torch.from_numpy(self._held_weights)

    def _release(self) -> tuple[Tensor, ...]:
        held, self._counted = self._held, self._counted - self._held_rows
        self._held, self._held_rows, self._held_age = (), 0, 0
        self._held_weights = None if self._held_weights is None else np.empty(0)
        return held

    def _queue(self, rows: Tensor, mask: Tensor | None) -> None:
        ripe, before = self._held_rows + len(rows) >= self._hold, len(rows)
        rows = torch.cat([*(self._release() if ripe else ()), rows])  # always a copy
        if mask is not None and len(rows) > before:
            mask = torch.cat([mask.new_ones(len(rows) - before), mask])
        if mask is not None:  # it may be another stream's, and is read again in `settle`
            mask.record_stream(torch.cuda.current_stream(mask.device))
        work, figures = self._begin(rows, mask) if ripe else (None, None)
        figures = figures or Figures(torch.linalg.vector_norm(rows.flatten(1), math.inf, 1))
        self._unsettled = _Unsettled(rows, mask, work, Reading((mask, figures)))

    def _absorb(
        self,
        rows: Tensor,
        at_once: bool,
        finite: bool,
        *,
        hold: bool = True,
        weights: Tensor | None = None,
    ) -> None:
        """Rows that have `weights` are finite, and each has some weight."""
        if hold and len(rows) < self._hold:
            if len(rows := (rows if finite else self._usable(rows)).clone()):
                self._held, self._held_rows = (*self._held, rows), self._held_rows + len(rows)
                self._counted += len(rows)
                if weights is not None and self._held_weights is not None:
                    self._held_weights = np.append(self._held_weights, weights.numpy())
            if self._held_rows >= self._hold:
                self.flush()
            return
        self.flush()
        if at_once:
            self._fade_by(len(rows))
        columns, most = [rows], UNLIMITED if at_once else self._span
        if weights is not None:
            columns, most = [rows, weights], min(most, max(block_size(rows), 8 * self._hold))
        for piece, *its_weights in self._pieces(columns, most):
            if not at_once:
                self._fade_by(len(piece))
            if its_weights:
                summary = weighted_summary(piece, *its_weights)
                refuse_overflow(summary.variance, piece.dtype)
                self._take_weighted(summary, its_weights[0], working_type(piece.dtype))
            self._counted += len(piece) if its_weights else self._take(piece, finite)

    def _pieces(self, columns: Sequence[Tensor], most: int) -> Iterator[Sequence[Tensor]]:
        """Rows, and any weights, cut alike."""
        parts = max(round(len(columns[0]) / min(self._piece_size(), most)), 1)
        if parts > 1 and self._shuffled:  # each part is a fair sample too, and later ones may grow
            for part in range(min(parts, 3)):
                yield from self._pieces([each[part :: min(parts, 3)] for each in columns], most)
        else:
            yield from zip(*(each.tensor_split(parts) for each in columns), strict=True)

    def _fade_by(self, rows: int) -> None:
        if self.half_life is not None:
            self._fade(age_weight(rows, self.half_life))

    def _usable(self, rows: Tensor) -> Tensor:
        """The finite rows. The others count as dropped."""
        if all_finite(rows):
            return rows
        finite = rows[finite_rows(rows.flatten(1))]
        self.dropped += len(rows) - len(finite)
        return finite

    def _begin(self, rows: Tensor, mask: Tensor | None) -> tuple[Any, Figures | None]:
        """Queue any work that needs no answer from the device. Returns it, and figures to read."""
        return None, None

    def _judge(self, figures: Any, count: int) -> Any:
        """What `_finish` needs to know, or None if the rows must go through `_take` after all."""

    def _finish(
        self, rows: Tensor, mask: Tensor | None, count: int, work: Any, verdict: Any
    ) -> None:
        """Fold in the work that was begun, with no wait."""

    @abstractmethod
    def _piece_size(self) -> int:
        """How many rows `_take` would like next."""

    @abstractmethod
    def _take(self, rows: Tensor, finite: bool) -> int:
        """Fold in a piece, and return how many of its rows counted. They may be known `finite`."""

    @abstractmethod
    def _take_weighted(self, piece: Summary, weights: Tensor, dtype: torch.dtype) -> None:
        """Fold in the `weighted_summary` of rows of this working type."""

    @abstractmethod
    def _fade(self, factor: float) -> None:
        """Multiply the weight of all that has been folded in."""

    @abstractmethod
    def _summarise(self, held: list[Summary]) -> Summary:
        """The summary of what has been folded in, and of these, with no wait."""
