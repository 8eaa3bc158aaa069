"""Fitting a subspace to rows in memory, which can be read in any order and more than once."""

import math
from dataclasses import replace

from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.errors import NonFiniteRowError
from eigenstream.core.linalg.blocks import block_size
from eigenstream.core.linalg.precision import isolated, refuse_non_finite
from eigenstream.core.linalg.products import new_rows
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import ROWS_FOR_3K, SubspaceSettings, sketch_height
from eigenstream.core.subspace.sketch import Sketch
from eigenstream.core.subspace.summary import Summary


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
    least = max(8 * (settings.height or settings.rank), 1024)
    return max(least, min((1 << 22) // settings.width, 16384))


def strided_pieces(rows: Tensor, size: int) -> list[Tensor]:
    """Every row once, in views that each take every n-th row, and so sample all of them."""
    every = -(-len(rows) // size)
    while any(every % factor == 0 for factor in range(2, math.isqrt(every) + 1)):
        every += 1  # a prime keeps out of step with any sequence length
    return [rows[first::every] for first in golden_order(every, 0, every)]


@isolated()
def fit(
    rows: Tensor, settings: SubspaceSettings
) -> tuple[SummaryRule, Accumulator[Summary], Subspace]:
    """The subspace of the rows, with the method and the accumulator that can go on from them."""
    short = not settings.exact and len(rows) < ROWS_FOR_3K * settings.rank
    if short:  # more passes cost less than a taller sketch
        settings = replace(settings, height=sketch_height(settings.width, settings.rank))
    method = SummaryRule(settings)
    accumulator = method.accumulator()
    if settings.exact:
        accumulator.add(Batch(rows))
        return method, accumulator, method.solve({"": Contribution(accumulator.snapshot())}, None)
    if rows.stride(1) != 1:  # as from a data frame, whose single rows are slow to read
        rows = new_rows(rows, *rows.shape).copy_(rows)
    accumulator.restore(summary := _sketched(rows, settings, short))
    draft = method.draft({"": Contribution(summary)}, None)
    # Pieces of about two million codes.
    codes = method.measure(draft, rows.split(max(1 << 14, (1 << 21) // settings.rank)))
    subspace = method.refine({"": Contribution(summary, measurement=codes)}, None, draft)
    return method, accumulator, subspace


def _sketched(rows: Tensor, settings: SubspaceSettings, short: bool) -> Summary:
    """One pass or, for `short` rows, a start on a sample and three passes."""

    def read(sketch: Sketch, pieces: list[Tensor]) -> Sketch:
        try:
            for piece in pieces:
                sketch.add(Batch(piece, shuffled=True))
        except NonFiniteRowError:
            refuse_non_finite(rows)  # names the first such row of all, and not of the piece
        return sketch

    sketch, pieces = (
        Sketch(settings),
        strided_pieces(rows, max(4 * piece_rows(settings), block_size(rows))),
    )
    if not short or len(rows) < 3 * settings.height:  # so few are only held, and lose nothing
        return read(sketch, pieces).snapshot()
    # The start needs only a few rows for each of the sketch's.
    sketch = read(sketch, strided_pieces(rows, max(6 * settings.height, 1536))[:1])
    for last in (False, False, True):
        sketch = read(sketch.again(last=last), pieces)
    return sketch.snapshot()
