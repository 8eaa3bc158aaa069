"""Which rows a summary stands for, so that none is merged twice. It holds no rows or names."""

from __future__ import annotations

import hashlib
import math
import secrets
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.subspace.summary import Summary

_SAMPLED, _TELLING = 16, 8  # rows of an array that are hashed, and how many of them must differ
_LEAST_BATCH, _MOST_MARKS = 128, 4096  # so that a long stream of batches costs next to nothing
_LEAST_SIDE = 16  # in rows and columns. Smaller tables of whole numbers may match by chance.
_CLOSE = 1e-3  # of the standard error


def mark_of(*pieces: bytes) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(pieces)).digest()[:8], "little", signed=True)


@dataclass(frozen=True)
class Moments:
    """One fit's rows in a few numbers that no order, file format or type changes."""

    count: int
    variance: float
    probes: tuple[float, ...]  # their mean, along four fixed directions

    @classmethod
    def of(cls, summary: Summary, width: int) -> Moments | None:
        """Of the first `width` columns, unless other rows might well have the same."""
        mean, variance = summary.mean[:width].cpu(), float(summary.variance)
        centred = float(mean.square().sum()) * summary.count <= _CLOSE * variance
        if min(summary.count, width) < _LEAST_SIDE or centred or not variance:
            return None
        steps = torch.arange(1, width + 1, dtype=torch.float64, device="cpu")
        probes = (float((steps.square() * turn).sin() @ mean) for turn in range(1, 5))
        return cls(summary.count, variance, tuple(probes))

    def matches(self, other: Moments) -> bool:
        """Whether they are far closer than two samples from one source would be."""
        share = _CLOSE / math.sqrt(self.count)
        return (
            self.count == other.count
            and math.isclose(self.variance, other.variance, rel_tol=share)
            and math.dist(self.probes, other.probes) <= share * math.sqrt(self.variance)
        )


@dataclass(frozen=True)
class Provenance:
    """A mark for each file or array that was read, and the moments of each fit that was merged."""

    marks: tuple[int, ...] = ()
    fits: tuple[Moments, ...] = ()

    def __add__(self, other: Provenance) -> Provenance:
        return Provenance(self.marks + other.marks, self.fits + other.fits)

    def after(self, rows: Any) -> Provenance:
        """With one more array: a tensor, or anything whose slices are. It waits for no device.

        If the first has no mark, a random one still tells this estimator and its copies.
        """
        if self.marks and (len(rows) < _LEAST_BATCH or len(self.marks) >= _MOST_MARKS):
            return self
        if (mark := _array_mark(rows)) is None:
            return self if self.marks else replace(self, marks=(secrets.randbits(63),))
        return self if mark in self.marks else replace(self, marks=(*self.marks, mark))

    def including(self, summary: Summary, width: int) -> Provenance:
        """With the moments of all its rows, unless it is already a merge of fits."""
        moments = None if self.fits else Moments.of(summary, width)
        return replace(self, fits=(moments,)) if moments else self

    def overlaps(self, other: Provenance) -> bool:
        shared = not set(self.marks).isdisjoint(other.marks)
        return shared or any(own.matches(theirs) for own in self.fits for theirs in other.fits)


def _array_mark(rows: Any) -> int | None:
    """None for rows on a GPU, or so alike that other arrays may hold the very same."""
    count = len(rows)
    if count < _TELLING or not rows[:1].is_cpu:
        return None
    places = [place * (count - 1) // (_SAMPLED - 1) for place in range(_SAMPLED)]
    whole = isinstance(rows, Tensor)
    sample = rows[places] if whole else torch.cat([rows[place : place + 1] for place in places])
    each = [row.tobytes() for row in sample.float().numpy()]
    return mark_of(str(count).encode(), *each) if len(set(each)) >= _TELLING else None
