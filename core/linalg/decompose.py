"""Eigenvectors and orthonormal rows."""

import torch
from torch import Tensor

from eigenstream.core.linalg.draws import noise
from eigenstream.core.linalg.precision import all_finite
from eigenstream.core.linalg.products import gram, matmul

_WIDE = 1536  # the size from which a partial eigensolve repays importing SciPy
_ITERATIONS, _EXCESS = 5, 3e-4


def descending_eigh(matrix: Tensor, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The largest `count` eigenvalues of a symmetric matrix, and their eigenvectors as rows."""
    size = matrix.shape[-1]
    if count and _repays_partial_solve(matrix, count):
        from scipy.linalg import eigh

        found = eigh(matrix.numpy(), subset_by_index=(size - count, size - 1))
        values, vectors = map(torch.from_numpy, found)
        if len(values) == count:  # LAPACK may come up short among equal eigenvalues
            return values.flip(0), cholesky_qr(vectors.T.flip(0))
    values, vectors = torch.linalg.eigh(matrix)
    largest = slice(-(count or size), None)
    return values[..., largest].flip(-1), vectors.mT[..., largest, :].flip(-2)


def iterated_eigh(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`descending_eigh` of a wide float64 covariance on a CPU, to a small excess residual.

    It is subspace iteration in float32, with half as many rows to spare, and a shift that centres
    the eigenvalues beyond those. The values are the true variances along the vectors. Where it
    has not converged, as on a flat spectrum, `descending_eigh` takes over.
    """
    if not _repays_partial_solve(matrix, count):
        return descending_eigh(matrix, count)
    unit, spare = (matrix / matrix.trace()).float(), max(count // 2, 32)
    # The busiest channels are a good start, and the noise reaches whatever they are blind to.
    rows = noise((count + spare, len(matrix)), seed=0).mul_(0.3 / len(matrix) ** 0.5)
    rows.scatter_(1, unit.diagonal().topk(len(rows)).indices[:, None], 1.0)
    for iteration in range(_ITERATIONS):
        image = matmul(rows, unit)
        if iteration > 1:
            last = torch.linalg.vecdot(image[-spare // 4 :], rows[-spare // 4 :]).mean()
            image -= 0.45 * last * rows
        overlap = gram(image.double())
        rows = matmul(inverse_factor(overlap, 1e-13 * overlap.diagonal()).float(), image)
    if all_finite(rows):
        wide = rows.double()
        values, turn = descending_eigh((image := wide @ matrix) @ wide.T)
        vectors, found = turn[:count] @ wide, values[:count]
        # A value is low by about its residual's square, over its gap to those beyond the rows.
        residuals = torch.linalg.vector_norm(turn[:count] @ image - found[:, None] * vectors, dim=1)
        lacking = residuals.square() / (found - values[-1])
        if lacking.sum() < _EXCESS * (matrix.trace() - found.sum()):
            return found, cholesky_qr(vectors)
    return descending_eigh(matrix, count)


def _repays_partial_solve(matrix: Tensor, count: int) -> bool:
    return matrix.is_cpu and matrix.ndim == 2 and len(matrix) >= max(_WIDE, 4 * count)


def orthonormal_rows(rows: Tensor) -> Tensor:
    """QR in row order: each row keeps its precision, and null rows are filled in."""
    basis: Tensor = torch.linalg.qr(rows.mT).Q.mT
    return basis.contiguous()


def outside(rows: Tensor, basis: Tensor, passes: int = 2) -> Tensor:
    """The rows less their parts along orthonormal ones. Two passes leave less rounding."""
    for _ in range(passes):
        rows = rows - matmul(matmul(rows, basis.T), basis)
    return rows


def completed(basis: Tensor, count: int) -> Tensor:
    """Orthonormal rows, with more up to `count`. Those depend only on the given rows' span."""
    if len(basis) == count:
        return basis
    start = noise((count - len(basis), basis.shape[1]), seed=0).to(basis)
    return torch.cat([basis, outside(orthonormal_rows(outside(start, basis)), basis)])


def inverse_factor(overlap: Tensor, ridge: Tensor) -> Tensor:
    """L⁻¹, for Cholesky's L·Lᵀ = overlap + diag(ridge). It whitens in row order, with no wait."""
    factor = torch.linalg.cholesky_ex(overlap + ridge.diag_embed()).L
    identity = torch.eye(ridge.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse


def whitener(overlap: Tensor, ridge: Tensor) -> Tensor:
    """W with W·overlap·Wᵀ ⪯ I, and equal to I in directions well above the `ridge`.

    `inverse_factor` falls short by the ridge's share of each eigenvalue. One step of Newton and
    Schulz squares that share.
    """
    inverse = inverse_factor(overlap, ridge)
    return inverse.add((inverse * ridge[..., None, :]) @ inverse.mT @ inverse, alpha=0.5)


def cholesky_qr(rows: Tensor) -> Tensor:
    """`orthonormal_rows`, up to signs. Rows that are nearly orthogonal need only Cholesky's QR.

    Its error grows as the inverse of the overlap's least eigenvalue, so that must be above 0.25.
    """
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    unit = rows * lengths.reciprocal().nan_to_num(posinf=0)
    overlap, identity = gram(unit), torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    if torch.linalg.cholesky_ex(overlap - 0.25 * identity).info:
        return orthonormal_rows(unit)
    return matmul(inverse_factor(overlap, overlap.new_zeros(len(rows))), unit)
