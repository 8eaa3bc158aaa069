"""Fitting a subspace to rows in memory, which can be read in any order and more than once."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.errors import NonFiniteRowError
from eigenstream.core.linalg.blocks import block_size
from eigenstream.core.linalg.precision import isolated, refuse_non_finite
from eigenstream.core.linalg.products import new_rows
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import (
    ROWS_FOR_2K,
    ROWS_FOR_3K,
    SubspaceSettings,
    sketch_height,
)
from eigenstream.core.subspace.sketch import Sketch
from eigenstream.core.subspace.summary import Summary, energy
from eigenstream.core.subspace.weighted import Weighing, refuse_marked, unusable
from eigenstream.core.transfers import to_device

_LEAST_SAMPLE = 1 << 16  # rows, which a GPU scans in the time that it takes to ask
_AFFORDABLE_WIDTH = 4096  # whose covariance takes 134 MB
_BEARABLE_LOSS = 0.02  # of their variance. The worst is then about 1% below its eigenvalue.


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
    least = 1024 if settings.exact else max(8 * (settings.height or settings.rank), 1024)
    return max(least, min((1 << 22) // settings.width, 16384))


def strided_pieces(rows: Tensor, size: int) -> list[Tensor]:
    """Every row once, in views that each take every n-th row, and so sample all of them."""
    every = -(-len(rows) // size)
    while any(every % factor == 0 for factor in range(2, math.isqrt(every) + 1)):
        every += 1  # a prime keeps out of step with any sequence length
    return [rows[first::every] for first in golden_order(every, 0, every)]


@isolated()
def fit(
    rows: Tensor, settings: SubspaceSettings, weights: Tensor | None = None, seed: int = 0
) -> tuple[SummaryRule, Accumulator[Summary], Subspace]:
    """The subspace of the rows, with the method and the accumulator that can go on from them."""
    short = (
        not settings.exact
        and Weighing.of(len(rows), weights).effective < ROWS_FOR_3K * settings.rank
    )
    if short:  # more passes cost less than a taller sketch
        settings = replace(settings, height=sketch_height(settings.width, settings.rank))
    method = SummaryRule(settings)
    accumulator = method.accumulator(seed)
    if settings.exact:
        accumulator.add(Batch(rows, weights=weights))
        return method, accumulator, method.solve({"": Contribution(accumulator.snapshot())}, None)
    if weights is not None:
        refuse_marked(unusable(rows, weights))
    if rows.stride(1) != 1:  # as from a data frame, whose single rows are slow to read
        rows = new_rows(rows, *rows.shape).copy_(rows)
    accumulator.restore(summary := _sketched(rows, weights, settings, short, seed))
    draft = method.draft({"": Contribution(summary)}, None)
    if covariance := instead_of_sketch(settings, summary, draft):
        return fit(rows, covariance, weights, seed)
    size = max(1 << 14, (1 << (21 if rows.is_cpu else 26)) // settings.rank)  # so many codes
    codes = method.measure(draft, rows.split(size), () if weights is None else weights.split(size))
    subspace = method.refine({"": Contribution(summary, measurement=codes)}, None, draft)
    return method, accumulator, subspace


def instead_of_sketch(
    settings: SubspaceSettings, summary: Summary, draft: Subspace
) -> SubspaceSettings | None:
    """The settings of a covariance, if `auto` can afford one and the sketch has done badly."""
    allowed = settings.method == "auto" and settings.width <= _AFFORDABLE_WIDTH
    return replace(settings, exact=True, height=0) if allowed and is_rough(summary, draft) else None


def is_rough(sketch: Summary, draft: Subspace) -> bool:
    """On a flat spectrum a sketch loses much along its weaker components, and misses the best."""
    if sketch.lost is None:
        return False
    weaker = slice(draft.rank // 2, draft.rank)
    lost = energy(sketch.lost.double() @ draft.components[weaker].to(sketch.mean).T)
    return float(lost) > _BEARABLE_LOSS * float(draft.explained_variance[weaker].sum())


def _batches(rows: Tensor, weights: Tensor | None, size: int) -> Iterator[Batch]:
    """`strided_pieces` of the rows that have weight, which must then be finite."""
    if weights is None:
        yield from (Batch(piece, shuffled=True) for piece in strided_pieces(rows, size))
        return
    for places in strided_pieces(weights.nonzero()[:, 0], size):
        piece = rows.index_select(0, to_device(places, rows.device))
        yield Batch(piece, shuffled=True, finite=True, weights=weights[places])


def _sketched(
    rows: Tensor, weights: Tensor | None, settings: SubspaceSettings, short: bool, seed: int
) -> Summary:
    """One pass or, for `short` rows, a start on a sample and three passes.

    A GPU scans all the rows in the time that a few rounds take to end. So it starts on a large
    sample, and then makes its one pass as one round.
    """

    def read(sketch: Sketch, size: int, most: int | None = None) -> Sketch:
        try:
            for batch in islice(_batches(rows, weights, size), most):
                sketch.add(batch)
        except NonFiniteRowError:
            refuse_non_finite(rows)  # names the first such row of all, and not of the piece
        return sketch

    size = max(4 * piece_rows(settings), block_size(rows))
    count = len(rows) if weights is None else int(weights.count_nonzero())
    if not (short or rows.is_cpu) and weights is None:
        sample = max(_LEAST_SAMPLE, ROWS_FOR_2K * settings.rank, count // 8)
        sketch = read(Sketch(settings, seed, one_round=True), sample, most=1)
        return read(sketch.again(last=True), count).snapshot()
    if not short or count < 3 * settings.height:  # so few are only held, and lose nothing
        return read(Sketch(settings, seed), size).snapshot()
    # The start needs only a few rows for each of the sketch's.
    sketch = read(Sketch(settings, seed), max(6 * settings.height, 1536), most=1)
    for last in (False, False, True):
        sketch = read(sketch.again(last=last), size)
    return sketch.snapshot()
