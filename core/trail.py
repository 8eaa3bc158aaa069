"""A digest of a worker's rows in their order, which shows whether another has had the same ones.

Each row gets a mark: the direction and the log of the length of its projection on a few fixed
vectors, so that no row outweighs the others. The rows are cut into spans that grow with their
place, and the digest has the mean mark of each. It does not depend on how the rows were batched.

Saved states and checkpoints hold digests, so the marks and spans change only with a new format.
"""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import Classes
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.linalg.products import wide_matmul
from eigenstream.core.transfers import Reading, to_device

Floats = NDArray[np.floating[Any]]

_DIRECTIONS = 6
_TARGET = _DIRECTIONS + 1  # the column after a row's own mark
_COLUMNS = _TARGET + 2  # the last is a span's spread or, while it is summed, its marks' squares
_LEAST_SPAN, _GROWTH = 8, 23  # a span is a 23rd of the rows before it: 16 spans for each doubling
_MOST_MARKED = 1024  # rows at the start of a span, so that few forwards of a long run do any work
# Two samples from one source differ by 1.4 standard errors, and bfloat16 moves a row by under 0.05.
_CLOSE = 0.1
_ROUNDING, _TARGET_ROUNDING = 2e-7, 1e-3
# Rows of low rank come that close by chance in one span of ten, so fewer than these must be closer.
_TELLING, _VERY_CLOSE = 8 * _LEAST_SPAN, 1e-3
_EXPOSED = 2  # rows, of which a span's mean and spread would show too much


def _span_starts() -> NDArray[np.int64]:
    starts = [0]
    while starts[-1] < 2**60:
        starts.append(starts[-1] + max(_LEAST_SPAN, starts[-1] // _GROWTH))
    return np.array(starts)


_STARTS = _span_starts()
_STOPS = np.minimum(_STARTS[1:], _STARTS[:-1] + _MOST_MARKED)  # of each span's marked rows


def _sizes(rows: int) -> NDArray[np.int64]:
    """How many marked rows each span has, of those that have begun."""
    spans = np.searchsorted(_STARTS, rows)
    return np.minimum(_STOPS[:spans], rows) - _STARTS[:spans]


@dataclass(frozen=True)
class Digest:
    """For each span of `rows` rows, in float32: the mean mark, and the marks' spread about it."""

    rows: int
    spans: bytes

    def __post_init__(self) -> None:
        if self.rows > _STOPS[-1] or len(self.spans) != 4 * _COLUMNS * len(_sizes(self.rows)):
            raise InputError(f"a trail of {self.rows} rows cannot have {len(self.spans)} bytes")

    @cached_property
    def table(self) -> Floats:
        return np.frombuffer(self.spans, "<f4").reshape(-1, _COLUMNS)

    @cached_property
    def _first(self) -> list[float]:
        first: list[float] = self.table[0, :_TARGET].tolist()
        return first

    @cached_property
    def _first_margin(self) -> float:
        return _CLOSE * float(self.table[0, -1]) + _ROUNDING

    @property
    def concealed(self) -> Digest:
        """For a server: with zeros for a last span that has only a row or two."""
        size = 4 * _COLUMNS
        return Digest(self.rows, self.spans[:-size] + bytes(size)) if self._exposing else self

    @property
    def _exposing(self) -> bool:
        return bool(_sizes(self.rows)[-1] <= _EXPOSED)

    def repeats(self, other: Digest, *, targets: bool = True) -> bool | None:
        """Whether the shorter one's rows are the first of the other's. None if it is too short.

        Unless they are equally long, its last span cannot be compared.
        """
        rows, even = min(self.rows, other.rows), self.rows == other.rows
        if rows >= _LEAST_SPAN and math.dist(self._first, other._first) > self._first_margin:
            return False  # as nearly all pairs do, and a job may have millions
        spans = len(self.table) if even else bisect_right(_STOPS, rows)
        if rows >= _TELLING and self.spans.startswith(other.spans[: 4 * _COLUMNS * spans]):
            return True  # as all pairs do, if every rank was given the same rows
        own, theirs = self.table[:spans], other.table[:spans]
        gaps = np.linalg.norm(own[:, :_TARGET] - theirs[:, :_TARGET], axis=1)
        errors = np.minimum(own[:, -1], theirs[:, -1]) / np.sqrt(_sizes(rows)[:spans])
        if not (gaps <= _CLOSE * errors + _ROUNDING).all():
            return False
        if targets and not _same_targets(own[:, _TARGET], theirs[:, _TARGET]):
            return False
        if rows >= _TELLING:
            return True
        whole = even and rows >= _LEAST_SPAN and not self._exposing
        return (whole and bool((gaps <= _VERY_CLOSE * errors + _ROUNDING).all())) or None

    def may_reorder(self, other: Digest) -> bool:
        """Whether the other's rows may be these in another order.

        Only a digest in which every row is marked can tell more than their number.
        """
        if self.rows != other.rows or (sizes := _sizes(self.rows)).sum() < self.rows:
            return self.rows == other.rows
        gap = np.linalg.norm(sizes @ (self.table[:, :_TARGET] - other.table[:, :_TARGET]))
        spread = math.sqrt(sizes @ np.square(self.table[:, -1]))
        hidden = sizes[-1] * self._exposing * 4 * spread / math.sqrt(self.rows)
        return bool(gap <= _CLOSE * spread + _ROUNDING * self.rows + hidden)


@dataclass(frozen=True)
class Trail:
    """Makes a `Digest` as batches come. It never waits for the batch that it has just been given.

    Rows that only repeat one pattern, as a layer of positions gives, are the same on every honest
    worker, and so have no digest.
    """

    sums: Floats = field(default_factory=lambda: np.zeros((0, _COLUMNS)))
    pattern: Floats | None = None  # the first batch's projections, while the others have matched
    cyclic: bool = False  # whether the rows so far are repeats of a pattern
    unread: tuple[int, Reading, Floats | None] | None = None  # a batch's place, rows and labels

    @classmethod
    def resumed(cls, digest: Digest) -> Trail:
        sums = digest.table.astype(np.float64)
        sums[:, -1] = sums[:, -1] ** 2 + np.square(sums[:, :_TARGET]).sum(1)
        return cls(sums * _sizes(digest.rows)[:, None])

    @isolated()
    def after(self, batch: Batch, place: int) -> Trail:
        """With a batch that follows `place` counted rows."""
        span = np.searchsorted(_STOPS, place, "right")
        if place + len(batch.rows) <= _STARTS[span] or not len(batch.rows):
            return self
        mask, labels, values = batch.mask, None, None
        if isinstance(batch.targets, Classes):
            labels = np.array([*map(_label_mark, batch.targets.labels), np.nan])
            labels = labels[batch.targets.index.numpy()]
        elif batch.targets is not None:
            values = _projected(to_device(batch.targets, batch.rows.device))[:, 0]
        if batch.weights is not None:
            # A row of no weight is not counted, and so gets no finite mark.
            labels = batch.weights.log().numpy() + (0 if labels is None else labels)
        reading = Reading((_projected(batch.rows), mask, values))
        return replace(self._read, unread=(place, reading, labels))

    def digest(self, rows: int) -> Digest | None:
        """Of all the `rows` that have been counted."""
        whole, sizes = self._read, _sizes(rows)
        if whole.cyclic or not rows or len(whole.sums) != len(sizes):
            return None
        table = whole.sums / sizes[:, None]
        table[:, -1] = np.sqrt(np.maximum(table[:, -1] - np.square(table[:, :_TARGET]).sum(1), 0))
        return Digest(rows, table.astype("<f4").tobytes())

    @cached_property
    def _read(self) -> Trail:
        if self.unread is None:
            return self
        place, reading, labels = self.unread
        projected, mask, values = reading.get()
        rows = projected.numpy()
        targets = np.zeros(len(rows)) if labels is None else labels
        targets = targets if values is None else targets + np.arcsinh(values.numpy())
        counted = np.isfinite(rows).all(1) & np.isfinite(targets)
        counted &= True if mask is None else mask.numpy()
        if not len(rows := rows[counted]):
            return replace(self, unread=None)
        sums = _summed(self.sums, rows, targets[counted], place)
        if not place:
            return Trail(sums, rows, _is_periodic(rows))
        cyclic = self.pattern is not None and _begin_alike(rows, self.pattern)
        return Trail(sums, self.pattern if cyclic else None, cyclic)


def _projected(rows: Tensor) -> Tensor:
    rows = rows.detach().reshape(len(rows), -1)
    rows = rows if rows.dtype == torch.bfloat16 else rows.to(working_type(rows.dtype))
    return wide_matmul(rows, _signs(rows.shape[1], rows.dtype, rows.device))


@cache
def _signs(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same on every machine, since NumPy has frozen this generator."""
    signs = np.random.RandomState(0).randint(2, size=(width, _DIRECTIONS)) * 2 - 1
    return to_device(torch.from_numpy(signs).to(dtype), device)


@cache
def _label_mark(label: object) -> float:
    return int.from_bytes(hashlib.sha256(str(label).encode()).digest()[:2]) / 256


def _summed(sums: Floats, rows: Floats, targets: Floats, place: int) -> Floats:
    """With the marks of those rows that lie at the start of a span."""
    first, stop = np.searchsorted(_STOPS, place, "right"), len(_sizes(place + len(rows)))
    sums = np.pad(sums, ((0, max(stop - len(sums), 0)), (0, 0)))
    for span in range(first, stop):
        part = slice(max(_STARTS[span] - place, 0), _STOPS[span] - place)
        own = rows[part].astype(np.float64)
        length = np.linalg.norm(own, axis=1, keepdims=True)
        length[length == 0] = 1
        marks = np.hstack([own / length, np.log(length)])
        sums[span] += [*marks.sum(0), targets[part].sum(), np.square(marks).sum()]
    return sums


def _same_targets(own: Floats, theirs: Floats) -> bool:
    """Of spans' means, whose own spread gives the scale, however small the targets are."""
    if not len(own):
        return True
    allowed = float(_CLOSE * own.std() + 8 * _ROUNDING * np.abs(own).max())
    return bool((np.abs(own - theirs) <= min(allowed, _TARGET_ROUNDING)).all())


def _close(rows: Floats, others: Floats) -> NDArray[np.bool_]:
    close: NDArray[np.bool_] = np.abs(rows - others).max(1) <= 1e-5 * np.abs(rows).max(1)
    return close


def _begin_alike(rows: Floats, others: Floats) -> bool:
    return bool(_close(rows[: len(others)], others[: len(rows)]).all())


def _is_periodic(rows: Floats) -> bool:
    again = np.flatnonzero(_close(rows[1 : len(rows) // 2 + 1], rows[:1]))
    return bool(len(again)) and _begin_alike(rows[again[0] + 1 :], rows)
