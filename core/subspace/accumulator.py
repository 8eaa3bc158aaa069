"""What the accumulators of a `Summary` share: batching, masks, the finite check and fading."""

import math
from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.errors import InputError
from eigenstream.core.linalg.precision import all_finite, finite_rows, isolated
from eigenstream.core.method import age_weight
from eigenstream.core.subspace.summary import Summary

# Rows fade in spans of an eighth of a half-life, so each one's weight is within 2^(1/8) of its due.
_SPANS_PER_HALF_LIFE = 8
UNLIMITED = 2**62


class SummaryAccumulator(Accumulator[Summary]):
    """Holds small batches until there are `hold` rows, and cuts large ones into pieces."""

    def __init__(self, width: int, hold: int, half_life: float | None) -> None:
        self.width, self.half_life = width, half_life
        self._shuffled = False
        self._span = math.ceil(half_life / _SPANS_PER_HALF_LIFE) if half_life else UNLIMITED
        self._hold = min(hold, self._span)
        self._held: tuple[Tensor, ...] = ()
        self._held_rows = self._held_age = 0

    def _add(self, batch: Batch, live: object) -> None:
        rows, mask, self._shuffled = batch.rows, batch.mask, batch.shuffled
        if rows.shape[1] != self.width:
            raise InputError(f"the rows have width {rows.shape[1]}, not {self.width} as before")
        if mask is not None and not rows.is_cuda:  # only the kernels read a mask for nothing
            rows, mask = rows[mask], None
        if len(rows) >= self._hold:
            self.flush()
            self.count += self._work_through(rows, mask, at_once=batch.at_once)
        elif len(rows := self._usable(rows.clone(), mask)):
            self._held, self._held_rows = (*self._held, rows), self._held_rows + len(rows)
            self.count += len(rows)
            if self._held_rows >= self._hold:
                self.flush()

    def fade(self, rows: int) -> None:
        if self.half_life is not None:
            self._held_age += rows if self._held else 0
            if self._held_age >= self._span:
                self.flush()
            self._fade(age_weight(rows, self.half_life))

    @isolated()
    def snapshot(self) -> Summary:
        return self._summarise([Summary.of(torch.cat(self._held)).checked()] if self._held else [])

    @isolated()
    def flush(self) -> None:
        """Work through the rows that are held."""
        if self._held:
            rows, self._held, self._held_rows, self._held_age = torch.cat(self._held), (), 0, 0
            self._work_through(rows, None, at_once=True)

    def _work_through(self, rows: Tensor, mask: Tensor | None, *, at_once: bool) -> int:
        if at_once:
            self._fade_before(rows, mask)
        counted = 0
        for piece in self._pieces(rows, mask, UNLIMITED if at_once else self._span):
            if not at_once:
                self._fade_before(*piece)
            counted += self._take(*piece)
        return counted

    def _pieces(
        self, rows: Tensor, mask: Tensor | None, most: int
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        parts = max(round(len(rows) / min(self._piece_size(), most)), 1)
        if parts > 1 and self._shuffled:  # each part is a fair sample too, and later ones may grow
            for own in (slice(part, None, min(parts, 3)) for part in range(min(parts, 3))):
                yield from self._pieces(rows[own], None if mask is None else mask[own], most)
        else:
            for part in range(parts):
                own = slice(part * len(rows) // parts, (part + 1) * len(rows) // parts)
                yield rows[own], None if mask is None else mask[own]

    def _fade_before(self, rows: Tensor, mask: Tensor | None) -> None:
        if self.half_life is not None:
            self._fade(age_weight(len(rows) if mask is None else int(mask.sum()), self.half_life))

    def _usable(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        """The finite rows that the mask marks. The others that it marks count as dropped."""
        rows = rows if mask is None else rows[mask]
        if all_finite(rows):
            return rows
        finite = rows[finite_rows(rows)]
        self.dropped += len(rows) - len(finite)
        return finite

    @abstractmethod
    def _piece_size(self) -> int:
        """How many rows `_take` would like next."""

    @abstractmethod
    def _take(self, rows: Tensor, mask: Tensor | None) -> int:
        """Fold in a piece, and return how many of its rows counted."""

    @abstractmethod
    def _fade(self, factor: float) -> None:
        """Multiply the weight of all that has been folded in."""

    @abstractmethod
    def _summarise(self, held: list[Summary]) -> Summary:
        """The summary of what has been folded in, and of these."""
