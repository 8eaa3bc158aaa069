"""Spectra of columns of very unlike scale, such as a timestamp beside measurements.

An eigensolve errs by a share of the largest value. Rounding errs by a share of each column's own
scale, and so do sums of rows. These functions only add up rows, so they keep what it leaves.
"""

import torch
from torch import Tensor

from eigenstream.core.linalg.decompose import cholesky_qr, descending_eigh, outside
from eigenstream.core.linalg.products import gram

BLURRED = 1e-9  # the share of the total below which an eigensolve leaves a value few digits
_LEVEL = 1e-6  # the range of values that is taken from one eigensolve


def unlike(squares: Tensor) -> bool:
    """Whether columns with these sums of squares differ so much that their scales matter."""
    return bool(((squares > 0) & (squares < _LEVEL * squares.max())).any())


def column_squares(matrix: Tensor, dense: bool) -> Tensor:
    """The diagonal of a covariance, which is `matrix` if it is `dense`, and else matrixᵀ·matrix."""
    return matrix.diagonal() if dense else matrix.double().square().sum(0)


def graded_eigh(
    matrix: Tensor, dense: bool, count: int, resolution: float
) -> tuple[Tensor, Tensor]:
    """Up to `count` leading eigenvalues of such a covariance, and their eigenvectors as rows.

    Its rank is judged with every column at unit scale, where values above `resolution` of the
    total count. No more pairs than that are returned.
    """
    spread = column_squares(matrix, dense).clamp_min(0).sqrt()
    inverse = spread.reciprocal().nan_to_num(posinf=0)
    scaled = matrix * inverse
    values, vectors = descending_eigh(scaled * inverse[:, None] if dense else gram(scaled))
    rank = int((values > resolution * values.sum()).sum())
    values, vectors = values[:rank, None], vectors[:rank]
    # Both are sums of the matrix's rows, so columns that are equal stay exactly equal.
    rows = (vectors * inverse / values.sqrt() if dense else vectors) @ matrix.double()
    return graded_svd(rows, min(count, rank))[1:]


def graded_svd(rows: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` leading left singular vectors, squared singular values and right ones, as rows.

    Each level turns the remaining rows by an eigensolve, and keeps those that it resolves. What
    rounding left of these in the others is projected out, and the next level sees only the rest.
    """
    turn = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    left, values, right = turn[:0], rows.new_zeros(0), rows[:0]
    while len(values) < count:
        found, codes = descending_eigh(gram(rows))
        rows, turn = codes @ rows, codes @ turn
        resolved = 1 + int((found[1:] >= _LEVEL * found[0]).sum())  # one even after an overflow
        kept = min(resolved, count - len(values))
        left, right = torch.cat([left, turn[:kept]]), torch.cat([right, cholesky_qr(rows[:kept])])
        values = torch.cat([values, rows[:kept].square().sum(1)])
        rows, turn = outside(rows[kept:], right), turn[kept:]
    return left, values, right
