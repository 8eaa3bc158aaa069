"""The live basis, and the products with the pooled covariance A that move it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.linalg import polar
from eigenstream.core.linalg.precision import all_finite
from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary

# (share, matrix, dense). A sums share·matrix if dense, and else share·matrixᵀmatrix.
Terms = Sequence[tuple[float, Tensor, bool]]


@dataclass(frozen=True)
class LiveBasis:
    """One version of the live basis. Its rows span the subspace but are not sorted by variance."""

    version: int
    basis: Tensor
    mean: Tensor
    gram: Tensor  # the k×k covariance of the codes, as of the step before
    variance: float = 0.0
    drift: float = 0.0  # the root mean square move of a row in the last step

    @classmethod
    def start(cls, settings: SubspaceSettings) -> LiveBasis:
        basis = polar.starting_basis(settings.rank, settings.width).to(settings.dtype)
        gram = torch.eye(settings.rank, dtype=torch.float64)
        return cls(0, basis, basis.new_zeros(settings.width), gram)

    def successor(self, basis: Tensor, gram: Tensor, centre: Summary) -> LiveBasis:
        """The next version, on the CPU, from a step's outcome."""
        basis, gram = basis.to(self.basis), gram.cpu().double()
        if not polar.defect(basis) < polar.MAX_DEFECT:  # float32 kernels cannot resolve a huge step
            basis = polar.polar(basis)
        if not all(map(all_finite, (basis, gram, mean := centre.mean.to(basis)))):
            raise ArithmeticError("the update overflowed")
        drift = float(torch.linalg.matrix_norm(basis - self.basis)) / math.sqrt(len(basis))
        return LiveBasis(self.version + 1, basis, mean, (gram + gram.T) / 2, centre.variance, drift)


def image(rows: Tensor, terms: Terms) -> Tensor:
    """rows·A, without forming A."""
    total = torch.zeros_like(rows)
    narrow = {rows.dtype: rows, torch.float32: rows.float()}
    for share, matrix, dense in terms:
        if dense:
            total.addmm_(rows, matrix, alpha=share)
        elif len(matrix):
            codes = matmul(narrow[matrix.dtype], matrix.T)
            scale = float(codes.abs().max()) or 1.0  # keeps the second product within float32
            total.add_(matmul(codes / scale, matrix), alpha=share * scale)
    return total


def escape(basis: Tensor, terms: Terms) -> Tensor:
    """Swap the weakest direction for one outside the basis, if a row shows one twice as strong.

    A power step never finds a direction at right angles to its start. This does.
    """
    best, found = 0.0, basis[0]
    for share, matrix, dense in terms:
        if len(matrix):
            outside = matrix.double() - (matrix.double() @ basis.T) @ basis
            strength = outside.norm(dim=1) if dense else outside.square().sum(1)
            if (top := share * float(strength.max())) > best:
                best, found = top, outside[strength.argmax()]
    if not best:
        return basis
    rows = torch.cat([basis, found[None] / found.norm()])
    gram = image(rows, terms) @ rows.T
    values, vectors = torch.linalg.eigh(gram[:-1, :-1])
    if gram[-1, -1] <= max(2 * float(values[0]), 1e-9 * float(values[-1])):  # the second: rounding
        return basis
    weakest = vectors[:, 0]
    return polar.polar(basis.addr(weakest, rows[-1] - weakest @ basis))
