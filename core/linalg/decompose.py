"""Eigenvectors and orthonormal rows."""

import torch
from torch import Tensor

from eigenstream.core.linalg.products import gram, matmul

_WIDE = 1536  # the size from which a partial eigensolve repays importing SciPy


def descending_eigh(matrix: Tensor, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The largest `count` eigenvalues of a symmetric matrix, and their eigenvectors as rows."""
    size = len(matrix)
    if count and matrix.is_cpu and size >= max(_WIDE, 4 * count):
        from scipy.linalg import eigh

        found = eigh(matrix.numpy(), subset_by_index=(size - count, size - 1))
        values, vectors = map(torch.from_numpy, found)
        if len(values) == count:  # LAPACK may come up short among equal eigenvalues
            return values.flip(0), cholesky_qr(vectors.T.flip(0))
    values, vectors = torch.linalg.eigh(matrix)
    return values[-(count or size) :].flip(0), vectors.T[-(count or size) :].flip(0)


def orthonormal_rows(rows: Tensor) -> Tensor:
    """QR in row order: each row keeps its precision, and null rows are filled in."""
    basis: Tensor = torch.linalg.qr(rows.T).Q.T
    return basis.contiguous()


def cholesky_qr(rows: Tensor) -> Tensor:
    """`orthonormal_rows`, up to signs. Rows that are nearly orthogonal need only Cholesky's QR.

    Its error grows as the inverse of the overlap's least eigenvalue, so that must be above 0.25.
    """
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    unit = rows * lengths.reciprocal().nan_to_num(posinf=0)
    overlap, identity = gram(unit), torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    if torch.linalg.cholesky_ex(overlap - 0.25 * identity).info:
        return orthonormal_rows(unit)
    factor = torch.linalg.cholesky(overlap)
    return matmul(torch.linalg.solve_triangular(factor, identity, upper=False), unit)
