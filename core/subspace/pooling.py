"""The subspace of many workers' summaries, in time that is linear in their number."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.linalg.decompose import cholesky_qr
from eigenstream.core.linalg.krylov import Stack, krylov_height, leading_rows, start_height
from eigenstream.core.linalg.precision import widest
from eigenstream.core.subspace import lost
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.solve import eigensolve, with_lost_variance
from eigenstream.core.subspace.summary import Summary, pool_means
from eigenstream.core.subspace.truncation import largest_rows, pool_within

_STACKED_SKETCHES = 8  # as many as are pooled by one eigensolve, whose cost is cubic
# Sampling leaves the best basis for n rows an excess residual of about k/n on any others. Iteration
# may add this share of that, within these bounds.
_SHARE_OF_SAMPLING, _LEAST_EXCESS, _MOST_EXCESS = 0.3, 2e-5, 3e-4


def solve_pooled(
    parts: Sequence[Summary], settings: SubspaceSettings, start: Tensor | None = None
) -> tuple[Subspace, Tensor | None]:
    """Every component up to the rank, and a `start` that saves time if the rows change little.

    Many wide sketches are iterated on. Eigensolves serve for few or narrow ones, for covariances,
    and for values that iteration cannot resolve: those of graded columns, or past the rows' rank.
    """
    rows, least = sum(part.height + 1 for part in parts), krylov_height(settings.rank)
    sketches = not settings.exact and len(parts) > 1 and not any(part.dense for part in parts)
    large = sketches and min(rows, settings.width) > least
    if large and (found := _iterated(parts, settings, start)):
        return found
    height = settings.width if settings.exact else _STACKED_SKETCHES * settings.height
    return eigensolve(pool_within(parts, height), settings), None


def solve_bytes(settings: SubspaceSettings, workers: int) -> int:
    """The most that `solve_pooled` copies of so many summaries. It is mostly the same for any."""
    width, each = settings.width, (settings.height or settings.width) + 1
    most = width if settings.exact else _STACKED_SKETCHES * settings.height
    rows = min(workers * each, max(most, 2 * each))
    side, levels = min(rows, width), math.log2(workers * each / max(rows, 1) + 1)
    if settings.exact:  # a graded solve's copies, or else a half at each level of the tree
        return int(8 * side * max(7 * width + 4 * side, (5 + levels) * width))
    # The stack, its copies in a graded solve, and a half that waits at each level of the tree.
    tree = 8 * (rows * width * (4 + levels) + 4 * side**2)
    lost_rows = 24 * min(workers, _STACKED_SKETCHES) * lost.LOST_ROWS * width
    codes = 3 * workers * each * krylov_height(settings.rank) * settings.dtype.itemsize
    return int(tree) + lost_rows + codes


def _iterated(
    parts: Sequence[Summary], settings: SubspaceSettings, start: Tensor | None
) -> tuple[Subspace, Tensor] | None:
    centre, shares, offsets = pool_means(parts)
    if not settings.center:
        offsets = torch.cat([offsets, centre.mean[None]])
    total = float((centre if settings.center else centre.uncentred()).variance)
    factors = [part.matrix for part in parts]
    dtype, spread, rank = widest(factors), math.sqrt(total), settings.rank
    if not torch.finfo(dtype).tiny < spread < torch.finfo(dtype).max:
        return None
    scales = [math.sqrt(share) / spread for share in shares]
    stack = Stack([*factors, (offsets / spread).to(dtype)], [*scales, 1.0])

    if start is None:  # the heaviest worker's rows are nearly the answer, if the others are like it
        heaviest = shares.index(max(shares))
        start = largest_rows(factors[heaviest].to(dtype) * scales[heaviest], start_height(rank))
    excess = min(max(_SHARE_OF_SAMPLING * rank / centre.weight, _LEAST_EXCESS), _MOST_EXCESS)
    if (rows := leading_rows(stack, start.to(dtype), rank, excess)) is None:
        return None
    if lossy := [(s, p.lost) for s, p in zip(shares, parts, strict=True) if p.lost is not None]:
        own_shares, own_rows = zip(*lossy, strict=True)
        centre = replace(centre, lost=lost.pooled_in_turn(own_rows, own_shares, centre.count))
    basis, values = cholesky_qr(rows[:rank]), rows[:rank].square().sum(1) * total
    return with_lost_variance(basis, values, centre, settings), rows.to(dtype)
