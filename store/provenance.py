"""Which rows a summary stands for, so that none is merged twice. It holds no rows or names."""

from __future__ import annotations

import hashlib
import json
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.linalg.graded import column_squares
from eigenstream.core.merging import Part
from eigenstream.core.subspace.pieces import Pieces, sampled_places
from eigenstream.core.subspace.summary import Summary
from eigenstream.store.identity import sample
from eigenstream.store.locations import in_parallel, stamp

# Summaries store what these decide, so they cannot change without a new format.
_BLOCKS, _BLANK_BLOCKS = 6, 1024
_GROUPS = 8  # of columns. Half of them must have a spread, and a mean that is not zero.
_TELLING = 8  # of an array's sampled rows must differ
_LEAST_BATCH, _MOST_MARKS = 128, 4096  # so that a long stream of batches costs next to nothing
_LEAST_SIDE = 16  # in rows and columns. Smaller tables of whole numbers may match by chance
_CLOSE = 1e-3  # of the standard error


def file_marks(paths: Sequence[Path], parts: Sequence[Sequence[str]]) -> list[int]:
    """For each file and the names of what is read in it: a number that only copies share."""

    def mark(path: Path, part: Sequence[str]) -> int:
        blocks = sample(path, _BLOCKS)
        if len(set(blocks)) < len(blocks):  # as in sparse rows, where other files may be as blank
            blocks = sample(path, _BLANK_BLOCKS)
        return _mark_of(json.dumps([stamp(path).size, *sorted(part)]).encode(), *blocks)

    return in_parallel(lambda job: mark(*job), list(zip(paths, parts, strict=True)), paths)


@dataclass(frozen=True)
class Moments:
    """One fit's rows in a few numbers that no order, file format or type changes.

    Each group of columns is judged by its own spread, so that no large column hides the others.
    """

    count: int
    variance: float
    means: tuple[float, ...]  # summed over each group
    spreads: tuple[float, ...]  # the root of each group's summed variances

    @classmethod
    def of(cls, summary: Summary, width: int) -> Moments | None:
        """Of the first `width` columns, unless other rows might well have the same."""
        if min(summary.count, width) < _LEAST_SIDE:
            return None
        squares = column_squares(summary.matrix, summary.dense)
        if summary.lost is not None:
            squares = squares + column_squares(summary.lost, dense=False)
        means, spreads = _grouped(summary.mean[:width]), _grouped(squares[:width]).sqrt()
        off_centre = means.square() * summary.count > _CLOSE * spreads.square()
        if int((off_centre & (spreads > 0)).sum()) < _GROUPS // 2:
            return None
        variance = summary.variance if width == summary.width else squares[:width].sum()
        return cls(summary.count, float(variance), tuple(means.tolist()), tuple(spreads.tolist()))

    @classmethod
    def of_numbers(cls, numbers: Sequence[float]) -> Moments:
        count, variance, *rest = numbers
        return cls(int(count), variance, tuple(rest[:_GROUPS]), tuple(rest[_GROUPS:]))

    def numbers(self) -> tuple[float, ...]:
        return self.count, self.variance, *self.means, *self.spreads

    def matches(self, other: Moments) -> bool:
        """Whether they are far closer than two samples from one source would be."""
        share = _CLOSE / math.sqrt(self.count)
        return (
            self.count == other.count
            and math.isclose(self.variance, other.variance, rel_tol=share)
            and all(
                math.isclose(own, theirs, rel_tol=0 if spread else 1e-6, abs_tol=share * spread)
                for own, theirs, spread in zip(self.means, other.means, self.spreads, strict=True)
            )
        )


@dataclass(frozen=True)
class Provenance:
    """A mark for each file or array that was read, and the moments of each fit that was merged."""

    marks: frozenset[int] = frozenset()
    fits: tuple[Moments, ...] = ()

    def __add__(self, other: Provenance) -> Provenance:
        return Provenance(self.marks | other.marks, self.fits + other.fits)

    def after(self, rows: Tensor | Pieces, weights: Tensor | None) -> Provenance:
        """With one more array, which has just been read. It waits for no device.

        If the first has no mark, a random one still tells this estimator and its copies.
        """
        if self.marks and (len(rows) < _LEAST_BATCH or len(self.marks) >= _MOST_MARKS):
            return self
        if (mark := _array_mark(rows, weights)) is None:
            return self if self.marks else replace(self, marks=frozenset([secrets.randbits(63)]))
        return self if mark in self.marks else Provenance(self.marks | {mark}, self.fits)

    def including(self, part: Part) -> Provenance:
        """With the moments of all its rows, unless it is already a merge of fits."""
        moments = None if self.fits else Moments.of(part.pooled, part.settings.width)
        return replace(self, fits=(moments,)) if moments else self

    def overlaps(self, other: Provenance) -> bool:
        shared = not self.marks.isdisjoint(other.marks)
        return shared or any(own.matches(theirs) for own in self.fits for theirs in other.fits)


class Ledger:
    """Adds provenances up, and names any two that hold some of the same rows."""

    def __init__(self, force: bool, flag: str) -> None:
        """`flag` is how a user gives `force`."""
        self.total, self._force, self._flag = Provenance(), force, flag
        self._entries: list[tuple[object, Provenance]] = []

    def add(self, name: object, own: Provenance) -> None:
        if not self._force and self.total.overlaps(own):
            twin = next(twin for twin, earlier in self._entries if earlier.overlaps(own))
            raise InputError(
                f"{twin} and {name} hold some of the same rows, which would count twice; "
                f"leave one out or, if they only look alike, pass {self._flag}"
            )
        self.total += own
        self._entries.append((name, own))


def _mark_of(*pieces: bytes) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(pieces)).digest()[:8], "little", signed=True)


def _grouped(values: Tensor) -> Tensor:
    """Column i is in group i mod 8."""
    padded = torch.nn.functional.pad(values.cpu(), (0, -len(values) % _GROUPS))
    return padded.view(-1, _GROUPS).sum(0)


def _array_mark(rows: Tensor | Pieces, weights: Tensor | None) -> int | None:
    """None for rows on a GPU, or so alike that other arrays may hold the very same."""
    if len(rows) < _TELLING or (isinstance(rows, Tensor) and not rows.is_cpu):
        return None
    if isinstance(rows, Tensor):
        places = torch.from_numpy(sampled_places(len(rows)))
        each = [row.tobytes() for row in rows.index_select(0, places).float().numpy()]
    else:
        each = rows.sample()
    # Other rows of the same array are other rows.
    used = b"" if weights is None or weights.all() else np.packbits(weights.numpy() > 0).tobytes()
    return _mark_of(str(len(rows)).encode(), used, *each) if len(set(each)) >= _TELLING else None
