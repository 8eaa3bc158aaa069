"""What every way of condensing rows shares: batching, the finite check and the clock."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from eigenstream.core.ages import age_weight
from eigenstream.core.errors import InputError, LimitError
from eigenstream.core.linalg.precision import (
    all_finite,
    finite_rows,
    isolated,
    precise,
    refuse_non_finite,
)
from eigenstream.core.subspace.summary import Summary

_FADES_PER_HALF_LIFE = 8  # rows that fade as one span at most this fraction of a half-life


class Condenser(ABC):
    """Takes batches of rows and keeps their summary.

    Attributes are rebound and never changed in place, so `copy.copy` is a cheap snapshot that
    another thread can read. Small batches are held until there are `hold` rows to work on.
    """

    def __init__(self, width: int, hold: int, half_life: float | None) -> None:
        self.width = width
        self.half_life = half_life
        self.shuffled = False  # whether every batch is a fair sample of all the rows
        self.count = 0
        self.dropped = 0
        self._span = math.ceil(half_life / _FADES_PER_HALF_LIFE) if half_life else 2**62
        self._hold = min(hold, self._span)
        self._held: tuple[Tensor, ...] = ()
        self._held_rows = 0
        self._held_age = 0

    def __copy__(self) -> Self:
        """Several times as quick as the default, which a small batch would feel."""
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def absorb(self, rows: Tensor, keep: Tensor | None = None, *, at_once: bool = False) -> None:
        """Take in the rows that `keep` marks. Non-finite ones are left out, and counted.

        Under a half-life, the earlier rows of a batch are older, unless it came `at_once`.
        """
        count, width = rows.shape
        if width != self.width:
            raise InputError(f"the rows have width {width}, not {self.width} as before")
        if keep is not None and (not rows.is_cuda or count < self._hold):
            rows, keep = rows[keep], None
            count = len(rows)
        if count >= self._hold:
            with precise():
                self._flush()
                self.count += self._work_through(rows, keep, at_once=at_once)
            return
        rows = self._usable(rows.detach().clone(), None)
        if count := rows.shape[0]:
            self._held = (*self._held, rows)
            self._held_rows += count
            self.count += count
            if self._held_rows >= self._hold:
                with precise():
                    self._flush()

    def extended(self, rows: Tensor) -> Self:
        """A copy that has also absorbed these rows, all of which must be finite."""
        after = copy.copy(self)
        after.absorb(rows)
        if after.dropped > self.dropped:
            refuse_non_finite(rows)
        return after

    def age(self, rows: int) -> None:
        """Fade by the rows that other workers have given the stream."""
        if self.half_life is not None and rows > 0:
            with precise():
                self._held_age += rows if self._held else 0
                factor = age_weight(rows, self.half_life)
                if self._held_age >= self._span:
                    self._flush()
                self._fade(factor)

    def summary(self) -> Summary:
        """The summary of every row so far. It changes nothing, and all its sums are float64."""
        with isolated():
            held = [Summary.of(torch.cat(self._held))] if self._held else []
            return self._summarise([_in_range(part) for part in held])

    def restore(self, summary: Summary) -> None:
        """Begin from an earlier summary. Call it before any rows."""
        self.count = summary.count
        self._restore(summary)

    def _flush(self) -> None:
        if self._held:
            rows, self._held, self._held_rows, self._held_age = torch.cat(self._held), (), 0, 0
            self._work_through(rows, None, at_once=True)

    def _work_through(self, rows: Tensor, keep: Tensor | None, *, at_once: bool) -> int:
        if at_once:
            self._fade_before(rows, keep)
        counted = 0
        for piece in self._pieces(rows, keep, 2**62 if at_once else self._span):
            if not at_once:
                self._fade_before(*piece)
            counted += self._take(*piece)
        return counted

    def _pieces(
        self, rows: Tensor, keep: Tensor | None, most: int
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        parts = max(round(len(rows) / min(self._piece_size(), most)), 1)
        if parts == 1:
            yield rows, keep
        elif self.shuffled:  # each part is as fair a sample as the whole, and later ones may grow
            for own in (slice(part, None, min(parts, 3)) for part in range(min(parts, 3))):
                yield from self._pieces(rows[own], None if keep is None else keep[own], most)
        else:
            for part in range(parts):
                own = slice(part * len(rows) // parts, (part + 1) * len(rows) // parts)
                yield rows[own], None if keep is None else keep[own]

    def _fade_before(self, rows: Tensor, keep: Tensor | None) -> None:
        if self.half_life is not None:
            self._fade(age_weight(len(rows) if keep is None else int(keep.sum()), self.half_life))

    def _usable(self, rows: Tensor, keep: Tensor | None) -> Tensor:
        """The kept, finite rows. The others that were to be kept count as dropped."""
        rows = rows if keep is None else rows[keep]
        if all_finite(rows):
            return rows
        finite = rows[finite_rows(rows)]
        self.dropped += len(rows) - len(finite)
        return finite

    @abstractmethod
    def _piece_size(self) -> int:
        """How many rows `_take` would like next."""

    @abstractmethod
    def _take(self, rows: Tensor, keep: Tensor | None) -> int:
        """Fold in a piece, and return how many of its rows counted."""

    @abstractmethod
    def _fade(self, factor: float) -> None: ...

    @abstractmethod
    def _summarise(self, held: list[Summary]) -> Summary: ...

    @abstractmethod
    def _restore(self, summary: Summary) -> None: ...


def check_range(variance: float) -> None:
    if not variance < 1e280:
        raise LimitError("the rows spread over more than 1e140, so their variance would overflow")


def _in_range(summary: Summary) -> Summary:
    check_range(summary.variance)
    return summary
