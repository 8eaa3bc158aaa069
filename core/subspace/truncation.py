"""Cutting a summary down to fewer rows. What is cut joins its lost rows."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.linalg.decompose import descending_eigh, orthonormal_rows
from eigenstream.core.linalg.graded import BLURRED, column_squares, graded_svd, unlike
from eigenstream.core.linalg.products import gram, matmul
from eigenstream.core.subspace.lost import draw_signs
from eigenstream.core.subspace.summary import Summary, pool

_ITERATIONS = 2


def leading_codes(rows: Tensor, size: int) -> Tensor:
    """Orthonormal Q such that Q·rows are the best `size` rows: orthogonal, and largest first."""
    values, codes = descending_eigh(gram(rows.double()), size)
    # Rows in float32 were found by products that could not have resolved such small values.
    wide = rows.ndim == 2 and rows.dtype == torch.float64 and len(codes) <= rows.shape[1]
    if wide and values[-1] < BLURRED * values[0] and unlike(column_squares(rows, dense=False)):
        return graded_svd(rows, len(codes))[0]
    return codes


def truncated(summary: Summary, size: int) -> Summary:
    """The best `size` rows of a factor, in float64. Its eigensolve waits for the device."""
    if summary.height <= size:
        return summary
    return _projected(summary, leading_codes(summary.matrix, size))


def condensed(summary: Summary, size: int) -> Summary:
    """Nearly the best `size` rows, in the factor's own type and with no wait.

    It is subspace iteration from the largest rows. Only directions near the last come out mixed.
    """
    if summary.height <= size:
        return summary
    unit = in_units(summary)
    aim = largest_rows(unit, size)
    for _ in range(_ITERATIONS - 1):
        aim = matmul(orthonormal_rows(matmul(aim, unit.mT)), unit)
    return _projected(summary, orthonormal_rows(matmul(aim, unit.mT)))


def in_units(summary: Summary) -> Tensor:
    """The factor over the rows' spread, so that its products stay within its type's range."""
    spread = summary.variance.sqrt()[..., None, None].to(summary.matrix.dtype)
    return summary.matrix / spread.clamp_min(torch.finfo(spread.dtype).tiny)


def largest_rows(rows: Tensor, count: int) -> Tensor:
    order = torch.linalg.vector_norm(rows, dim=-1).argsort(descending=True, stable=True)
    return rows.gather(-2, order[..., :count, None].expand(*order.shape[:-1], -1, rows.shape[-1]))


def pool_within(parts: Sequence[Summary], height: int) -> Summary:
    """Pool any number of factors without stacking much more than `height` rows at once.

    Neighbours are merged in a tree that keeps half that height, so the time is linear in the
    number of parts, and whatever is dropped lies far below the rows that any one part holds.
    Nothing is dropped where a covariance is no larger than that.
    """
    if len(parts) <= 2 or sum(part.height + 1 for part in parts if not part.dense) <= height:
        return pool(parts)
    whole = parts[0].width <= height or any(part.dense for part in parts)
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    pooled = (pool_within(half, height) for half in halves)
    return pool([half if whole else truncated(half, height // 2) for half in pooled])


def _projected(summary: Summary, codes: Tensor) -> Summary:
    """Keep codes·rows. The rest, rows − codesᵀ·codes·rows, is only formed in its signed sums."""
    signs = draw_signs(summary.height, summary.count, codes).T
    mixing = torch.cat([codes, signs - matmul(matmul(signs, codes.mT), codes)], -2)
    kept, lost = (
        matmul(part, summary.matrix.to(codes))
        for part in mixing.split([codes.shape[-2], len(signs)], -2)
    )
    return replace(summary, matrix=kept, lost=lost if summary.lost is None else lost + summary.lost)
