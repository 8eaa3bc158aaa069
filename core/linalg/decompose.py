"""Eigenvectors and orthonormal rows."""

import torch
from torch import Tensor

from eigenstream.core.linalg.products import gram, matmul
from eigenstream.core.linalg.threads import blas_threads

_WIDE = 1536  # the size from which a partial eigensolve repays importing SciPy


def descending_eigh(matrix: Tensor, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The largest `count` eigenvalues of a symmetric matrix, and their eigenvectors as rows."""
    size = len(matrix)
    if count and matrix.is_cpu and size >= max(_WIDE, 4 * count):
        from scipy.linalg import eigh

        with blas_threads(torch.get_num_threads(), rescan=True):
            found = eigh(matrix.numpy(), subset_by_index=(size - count, size - 1))
        values, vectors = map(torch.from_numpy, found)
        if len(values) == count:  # LAPACK may come up short among equal eigenvalues
            return values.flip(0), cholesky_qr(vectors.T.flip(0))
    values, vectors = torch.linalg.eigh(matrix)
    return values[-(count or size) :].flip(0), vectors.T[-(count or size) :].flip(0)


def exceeds(matrix: Tensor, floor: float) -> bool:
    """Whether every eigenvalue of a symmetric matrix is above `floor`, without finding any."""
    lowered = matrix.clone()
    lowered.diagonal().sub_(floor)
    return not torch.linalg.cholesky_ex(lowered).info


def orthonormal_rows(rows: Tensor) -> Tensor:
    """QR in row order: each row keeps its precision, and null rows are filled in."""
    basis: Tensor = torch.linalg.qr(rows.T).Q.T
    return basis.contiguous()


def cholesky_qr(rows: Tensor) -> Tensor:
    """`orthonormal_rows`, up to signs. Rows that are nearly orthogonal need only Cholesky's QR."""
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    unit = rows * lengths.reciprocal().nan_to_num(posinf=0)
    if not exceeds(overlap := gram(unit), 0.25):
        return orthonormal_rows(unit)
    identity = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    factor = torch.linalg.cholesky(overlap)
    return matmul(torch.linalg.solve_triangular(factor, identity, upper=False), unit)
