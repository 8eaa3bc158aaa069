"""The live basis, and the products with the pooled covariance A that move it. None waits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from eigenstream.core.linalg import polar
from eigenstream.core.linalg.precision import all_finite, working_type
from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace import lost
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.transfers import numbers

# (share, matrix, dense). A sums share·matrix if dense, and else share·matrixᵀmatrix.
Terms = Sequence[tuple[float, Tensor, bool]]
# Values that are copied together, to be multiplied in one call. On a CPU they stay in its cache.
STACKED, STACKED_ON_CPU = 1 << 24, 1 << 19


@dataclass(frozen=True)
class LiveBasis:
    """One version of the live basis. Its rows span the subspace but are not sorted by variance.

    It is on the host, except that a step may start from a basis on any device.
    """

    version: int
    basis: Tensor
    mean: Tensor
    gram: Tensor  # the k×k covariance of the codes; under the plain rule, as of the step before
    variance: float = 0.0
    drift: float = 0.0  # the root mean square move of a row in the last step
    defect: float = 0.0  # ‖WWᵀ − I‖

    @classmethod
    def start(cls, settings: SubspaceSettings) -> LiveBasis:
        basis = polar.starting_basis(settings.rank, settings.width).to(settings.dtype)
        gram = torch.eye(settings.rank, dtype=torch.float64)
        return cls(0, basis, basis.new_zeros(settings.width), gram)

    def successor(self, basis: Tensor, gram: Tensor, mean: Tensor, variance: float) -> LiveBasis:
        """The next version, from a step's outcome on the host."""
        basis = basis.to(self.basis)
        if not (defect := polar.defect(basis)) < polar.MAX_DEFECT:
            defect = polar.defect(basis := polar.polar(basis))  # a step too huge for float32
        if not all(map(all_finite, (basis, gram, mean := mean.to(basis)))):
            raise ArithmeticError("the update overflowed")
        drift = float(torch.linalg.matrix_norm(basis - self.basis)) / math.sqrt(len(basis))
        gram = (gram + gram.T) / 2
        return LiveBasis(self.version + 1, basis, mean, gram, variance, drift, defect)


def image(rows: Tensor, terms: Terms, variance: Tensor) -> Tensor:
    """rows·A over the total variance, which keeps it within float32. A is never formed."""
    total, unit = torch.zeros_like(rows), variance.reciprocal().nan_to_num(posinf=0)
    for shares, matrix, dense in _stacks(terms):
        if dense:
            total += rows @ matrix * (shares * unit)
        else:
            codes = matmul(rows.to(matrix), matrix.T) * (shares * unit)
            total += matmul(codes.to(matrix), matrix)
    return total


def gram(rows: Tensor, terms: Terms) -> Tensor:
    """rows·A·rowsᵀ: the covariance of their codes."""
    total = rows.new_zeros(len(rows), len(rows))
    for shares, matrix, dense in _stacks(terms):
        codes = matmul(rows.to(matrix), matrix.T).double()
        total.addmm_(codes * shares, (rows if dense else codes).T)
    return total


def lost_codes(basis: Tensor, parts: Sequence[Summary], shares: Sequence[float]) -> Tensor | None:
    """The codes of the parts' lost rows, once those are pooled."""
    rows = [(s, part.lost) for s, part in zip(shares, parts, strict=True) if part.lost is not None]
    if not rows:
        return None
    stacks, wide = _stacks([(s, own, False) for s, own in rows]), working_type(rows[0][1].dtype)
    codes = torch.cat([matmul(stack.to(wide), basis.T.to(wide)) for _, stack, _ in stacks])
    return lost.pooled(codes.unflatten(0, (len(rows), -1)), [share for share, _ in rows], seed=0)


def strongest_outside(basis: Tensor, terms: Terms) -> Tensor:
    """As a row, the direction outside the basis that one row of a term shows most strongly."""
    strengths, found = [], []
    for shares, matrix, dense in _stacks(terms):
        outside = (wide := matrix.double()) - (wide @ basis.T) @ basis
        lengths = torch.linalg.vector_norm(outside, dim=1)
        strength, place = (shares * (lengths if dense else lengths.square())).max(0, keepdim=True)
        strengths.append(strength)
        found.append(outside.index_select(0, place))
    row = torch.cat(found).index_select(0, torch.cat(strengths).argmax(0, keepdim=True))
    row = torch.nn.functional.normalize(row, eps=1e-300)
    return row - (row @ basis.T) @ basis  # nothing is left of one that was only rounding


def escaped(rows: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Swap a basis's weakest direction for the row after it, if that is twice as strong.

    A power step never finds a direction at right angles to its start. This does. It returns the
    basis, and the covariance of its codes.
    """
    values, vectors = torch.linalg.eigh(covariance[:-1, :-1])
    if covariance[-1, -1] <= max(2 * float(values[0]), 1e-9 * float(values[-1])):  # or rounding
        return rows[:-1], covariance[:-1, :-1]
    weakest = vectors[:, :1]
    swap = torch.cat([torch.eye(len(weakest)).to(rows) - weakest @ weakest.T, weakest], 1)
    return swap @ rows, swap @ covariance @ swap.T


def _stacks(terms: Terms) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """The terms with a share for each row, and with runs of factors of one type stacked."""
    for (dense, _), run in groupby(terms, lambda term: (term[2], term[1].dtype)):
        alike = [(share, matrix) for share, matrix, _ in run if len(matrix)]
        most = max((matrix.numel() for _, matrix in alike), default=1)
        room = STACKED_ON_CPU if terms[0][1].is_cpu else STACKED
        size = 1 if dense else max(room // most, 1)
        for some in (alike[start : start + size] for start in range(0, len(alike), size)):
            shares, matrices = zip(*some, strict=True)
            stack = torch.cat(matrices) if len(some) > 1 else matrices[0]
            yield numbers(shares, stack.device, [len(rows) for rows in matrices]), stack, dense
