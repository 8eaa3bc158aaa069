"""Fitting a subspace to rows that can be read again: a shuffled pass, then a measuring one."""

import math

from torch import Tensor

from eigenstream.core.condenser import Condenser
from eigenstream.core.exact import Exact
from eigenstream.core.numerics import precise, refuse_non_finite
from eigenstream.core.plain import Plain
from eigenstream.core.settings import SubspaceSettings
from eigenstream.core.sketch import Sketch
from eigenstream.core.subspace import Subspace, refine, solve


def new_condenser(settings: SubspaceSettings, *, shuffled: bool = False) -> Condenser:
    if settings.rule == "plain":
        return Plain(settings)
    if not settings.exact:
        return Sketch(settings, shuffled=shuffled)
    rank = None if settings.method == "exact" else settings.rank
    return Exact(settings.width, settings.half_life, rank)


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
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return [rows[first::every] for first in golden_order(every, 0, every)]


@precise()
def fit(rows: Tensor, settings: SubspaceSettings) -> tuple[Subspace, Condenser]:
    """The subspace of rows in memory, and the condenser from which a stream can go on."""
    condenser = new_condenser(settings, shuffled=True)
    for piece in [rows] if settings.exact else strided_pieces(rows, piece_rows(settings)):
        condenser.absorb(piece)
        if condenser.dropped:
            refuse_non_finite(rows)
    summary = condenser.summary()
    subspace = solve(summary, settings)
    if not settings.exact:
        codes = Exact(settings.rank, rank=settings.rank)
        for piece in rows.split(16384):
            codes.absorb(subspace.codes_to_measure(piece))
        subspace = refine(subspace, codes.summary(), settings)
        condenser = new_condenser(settings)
        condenser.restore(summary)
    return subspace, condenser
