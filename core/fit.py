"""Fitting a subspace to rows that can be read again: a shuffled pass, then a measuring one."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from eigenstream.core.condenser import Condenser
from eigenstream.core.exact import Exact
from eigenstream.core.numerics import precise, refuse_non_finite
from eigenstream.core.plain import Plain
from eigenstream.core.settings import SubspaceSettings
from eigenstream.core.sketch import Sketch
from eigenstream.core.subspace import Subspace, refine, solve

CHUNK = 16  # rows that stay together in a shuffled pass


def new_condenser(settings: SubspaceSettings, *, shuffled: bool = False) -> Condenser:
    if settings.rule == "plain":
        return Plain(settings)
    if not settings.exact:
        return Sketch(settings, shuffled=shuffled)
    rank = None if settings.method == "exact" else settings.rank
    return Exact(settings.width, settings.half_life, rank)


def shuffled_chunks(chunks: int, start: int, stop: int) -> list[int]:
    """Places `start` to `stop` of a permutation that needs no memory.

    It strides by the golden ratio, so any run of places samples the whole range evenly.
    """
    stride = max(1, round(chunks * (math.sqrt(5) - 1) / 2))
    while math.gcd(stride, chunks) > 1:
        stride += 1
    return [place * stride % chunks for place in range(start, stop)]


def piece_rows(settings: SubspaceSettings) -> int:
    """How many rows to read at a time: enough for a round's check, and a few tens of MB."""
    rows = max(8 * settings.size, 1024, min((1 << 22) // settings.width, 16384))
    return -(-rows // CHUNK) * CHUNK


def shuffled_pieces(rows: Tensor, size: int) -> Iterator[Tensor]:
    """Every row once, in pieces that share one buffer."""
    whole = len(rows) // CHUNK
    chunks = rows[: whole * CHUNK].unflatten(0, (whole, CHUNK))
    buffer = rows.new_empty(min(size // CHUNK, whole), CHUNK, rows.shape[1])
    for start in range(0, whole, size // CHUNK):
        picked = shuffled_chunks(whole, start, min(start + len(buffer), whole))
        index = torch.tensor(picked, device=rows.device)
        yield torch.index_select(chunks, 0, index, out=buffer[: len(picked)]).flatten(0, 1)
    yield rows[whole * CHUNK :]


@precise()
def fit(rows: Tensor, settings: SubspaceSettings) -> tuple[Subspace, Condenser]:
    """The subspace of rows in memory, and the condenser from which a stream can go on."""
    condenser = new_condenser(settings, shuffled=True)
    for piece in [rows] if settings.exact else shuffled_pieces(rows, piece_rows(settings)):
        condenser.absorb(piece)
        if condenser.dropped:
            refuse_non_finite(rows)
    summary = condenser.summary()
    subspace = solve(summary, settings)
    if not settings.exact:
        codes = Exact(settings.rank)
        for piece in rows.split(16384):
            codes.absorb(subspace.codes_to_measure(piece))
        subspace = refine(subspace, codes.summary(), settings)
        condenser = new_condenser(settings)
        condenser.restore(summary)
    return subspace, condenser
