"""Fitting a subspace to rows that can be read again: condense them, then measure the result."""

import math
from dataclasses import replace

from torch import Tensor

from eigenstream.core.linalg.precision import precise, refuse_non_finite
from eigenstream.core.linalg.products import new_rows
from eigenstream.core.subspace.accumulator import Condenser
from eigenstream.core.subspace.covariance import Covariance
from eigenstream.core.subspace.gradient import Plain
from eigenstream.core.subspace.result import Subspace, refine, solve
from eigenstream.core.subspace.settings import SHORT, SubspaceSettings
from eigenstream.core.subspace.sketch import Sketch
from eigenstream.core.subspace.summary import Summary


def new_condenser(settings: SubspaceSettings, *, shuffled: bool = False) -> Condenser:
    if settings.rule == "plain":
        return Plain(settings)
    if not settings.exact:
        return Sketch(settings, shuffled=shuffled)
    if settings.method == "exact":
        return Covariance(settings.width, settings.half_life)
    # The fewest components that hold 99.9% are each above 0.1% of the mean channel, unchecked.
    rank = 0 if (settings.share or 1) <= 0.999 else settings.rank
    return Covariance(settings.width, settings.half_life, rank)


def golden_order(count: int, start: int, stop: int) -> list[int]:
    """Places `start` to `stop` of a permutation that needs no memory.

    It strides by the golden ratio, so any run of places samples the whole range evenly.
    """
    stride = max(1, round(count * (math.sqrt(5) - 1) / 2))
    while math.gcd(stride, count) > 1:
        stride += 1
    return [place * stride % count for place in range(start, stop)]


def piece_rows(settings: SubspaceSettings) -> int:
    """How many rows to read at a time: enough for a round's check, and a few tens of MB."""
    return max(8 * settings.size, 1024, min((1 << 22) // settings.width, 16384))


def strided_pieces(rows: Tensor, size: int) -> list[Tensor]:
    """Every row once, in views that each take every n-th row, and so sample all of them."""
    every = -(-len(rows) // size)
    while any(every % factor == 0 for factor in range(2, math.isqrt(every) + 1)):
        every += 1  # a prime keeps out of step with any sequence length
    return [rows[first::every] for first in golden_order(every, 0, every)]


@precise()
def fit(rows: Tensor, settings: SubspaceSettings) -> tuple[SubspaceSettings, Subspace, Condenser]:
    """The subspace of rows in memory, with what a stream needs to go on from them."""
    settings = settings.for_rows(len(rows))
    if settings.exact:
        condenser = new_condenser(settings).extended(rows)
        return settings, solve(condenser.summary(), settings), condenser
    if short := len(rows) < SHORT * settings.rank:  # more passes cost less than a taller sketch
        settings = replace(settings, oversampling=2)
    if rows.stride(1) != 1:  # as from a data frame, whose single rows are slow to read
        rows = new_rows(rows, *rows.shape).copy_(rows)
    summary = _sketched(rows, settings, short)
    draft, codes = solve(summary, settings), Covariance(settings.rank, rank=settings.rank)
    for piece in rows.split(max(1 << 14, (1 << 21) // settings.rank)):
        codes.absorb(draft.codes_to_measure(piece))
    condenser = new_condenser(settings)
    condenser.restore(summary)
    return settings, refine(draft, codes.summary(), settings), condenser


def _sketched(rows: Tensor, settings: SubspaceSettings, short: bool) -> Summary:
    """One pass or, for `short` rows, a start on a sample and three passes."""

    def read(sketch: Sketch, pieces: list[Tensor]) -> Sketch:
        for piece in pieces:
            sketch.absorb(piece)
            if sketch.dropped:
                refuse_non_finite(rows)
        return sketch

    sketch, pieces = Sketch(settings, shuffled=True), strided_pieces(rows, 4 * piece_rows(settings))
    if not short:
        return read(sketch, pieces).folded()
    sketch = read(sketch, strided_pieces(rows, max(6 * settings.size, 1536))[:1])
    for last in (False, False, True):
        sketch = read(sketch.again(rows, last=last), pieces)
    return sketch.folded()
