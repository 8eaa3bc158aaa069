"""Sparse rows. Wide ones are only ever multiplied, so they cost what their stored values do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from eigenstream.core.accumulator import Accumulator
from eigenstream.core.devices import CPU, moved
from eigenstream.core.errors import NonFiniteRowError
from eigenstream.core.linalg.decompose import orthonormal_rows, outside
from eigenstream.core.linalg.draws import noise
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.lost import draw_signs
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.pieces import PIECE_VALUES, Fit, Pieces, spans
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceSettings, sketch_height
from eigenstream.core.subspace.summary import Summary, pool, refuse_overflow
from eigenstream.core.subspace.truncation import condensed

Array = NDArray[np.float64]
_NARROW = 2048  # rows up to this width are scored as dense ones, where no difference cancels
_TOLERANCE = {torch.float32: 1e-7, torch.float64: 0.0}  # ARPACK's, where zero is the best it can do


@dataclass(frozen=True, kw_only=True)
class WideSettings(SubspaceSettings):
    """For sparse rows in one process, whose vocabulary or hash may be wider than any layer."""

    widest: ClassVar[int] = 1 << 24


class SparseRows(Pieces):
    """A SciPy matrix in CSR form. It is read in dense pieces where that is the cheaper way."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self.shape = matrix, matrix.shape
        narrow = np.can_cast(matrix.dtype, np.float32)
        self.dtype = torch.float32 if narrow else torch.float64

    def __getitem__(self, span: slice) -> Tensor:
        dtype = np.float32 if self.dtype == torch.float32 else np.float64
        return torch.from_numpy(self._matrix[span].astype(dtype, copy=False).toarray())

    def codes(self, subspace: Subspace, *, whiten: bool, strict: bool) -> Tensor:
        if strict:
            self._refuse_non_finite(None)
        out = torch.empty(len(self), len(subspace.components), dtype=self.dtype, device="cpu")
        for span, _, codes in self._projected(subspace):
            out[span] = codes * subspace.whitening() if whiten else codes
        return out

    def split(self, subspace: Subspace) -> Iterator[tuple[Tensor, Tensor]]:
        if self.shape[1] <= _NARROW:
            yield from super().split(subspace)
            return
        self._refuse_non_finite(None)
        mean = subspace.mean.double().numpy()
        for _, part, codes in self._projected(subspace):
            squares = _canonical(part).power(2).sum(1) - 2 * (part @ mean) + mean @ mean
            yield codes, (torch.from_numpy(squares) - codes.square().sum(1)).clamp_min(0)

    @isolated()
    def feed(
        self, method: SummaryRule, accumulator: Accumulator[Summary], weights: Tensor | None
    ) -> Accumulator[Summary]:
        if not self._repays_products(settings := method.settings, weights):
            return super().feed(method, accumulator, weights)
        before = moved(accumulator.glance(), CPU)
        fresh = self._summary(settings, weights, before.count)
        both = pool([before, fresh], settings.dtype, tall=True)
        (after := method.accumulator()).restore(condensed(both, settings.height))
        return after

    @isolated()
    def fit(self, settings: SubspaceSettings, weights: Tensor | None, seed: int) -> Fit:
        if not settings.exact:  # Lanczos needs no more rows than a later batch does
            settings = replace(settings, height=sketch_height(settings.width, settings.rank))
        if not self._repays_products(settings, weights):
            return super().fit(settings, weights, seed)
        accumulator = (method := SummaryRule(settings)).accumulator(seed)
        accumulator.restore(summary := self._summary(settings, weights, seed))
        return method, accumulator, method.solve({"": Contribution(summary)}, None)

    def _repays_products(self, settings: SubspaceSettings, weights: Tensor | None) -> bool:
        """Otherwise the dense rows, or their covariance, are no larger than a sketch."""
        count = len(self) if weights is None else int(weights.count_nonzero())
        sketched = not (settings.exact or settings.half_life)
        return sketched and min(count, settings.width) >= 3 * settings.height

    def _summary(self, settings: SubspaceSettings, weights: Tensor | None, seed: int) -> Summary:
        """Its first rows are the leading components, by Lanczos. The rest are for later batches."""
        self._refuse_non_finite(weights)
        matrix, own = self._matrix, np.ones(len(self)) if weights is None else weights.numpy()
        if not own.all():
            matrix, own = matrix[own > 0], own[own > 0]
        rows = _Centred(matrix, own / own.sum())
        refuse_overflow(variance := rows.variance(), self.dtype)
        left = rows.leading_codes(settings.rank, _TOLERANCE[working_type(self.dtype)], seed)
        spare = noise((settings.height - len(left), len(own)), seed).double()
        spare = rows.codes(rows.sums(outside(spare, left)))  # one power step
        left = orthonormal_rows(torch.cat([left, spare]))
        factor = rows.sums(left).to(settings.dtype)
        lost = rows.sums(outside(draw_signs(len(own), seed, left).T, left)).to(settings.dtype)
        mean = torch.from_numpy(rows.mean)
        return Summary(len(own), float(own.sum()), mean, variance, factor, lost=lost)

    def _projected(self, subspace: Subspace) -> Iterator[tuple[slice, Any, Tensor]]:
        """Each part of the rows, with its float64 codes."""
        basis = np.ascontiguousarray(subspace.components.numpy().T, np.float64)
        offset = subspace.mean.double().numpy() @ basis
        for span, part in _parts(self._matrix, PIECE_VALUES // max(basis.shape[1], 1)):
            yield span, part, torch.from_numpy(part @ basis - offset)

    def _refuse_non_finite(self, weights: Tensor | None) -> None:
        for span, part in _parts(self._matrix):
            places = np.flatnonzero(~np.isfinite(part.data))
            rows = span.start + np.searchsorted(part.indptr, places, "right") - 1
            if len(rows := rows if weights is None else rows[weights.numpy()[rows] > 0]):
                raise NonFiniteRowError(int(rows[0]))


class _Centred:
    """A = diag(√shares)·(X − mean), which is never formed. AᵀA is the covariance."""

    def __init__(self, matrix: Any, shares: Array) -> None:
        self._parts, self._shares = list(_parts(matrix)), shares
        self._roots, self._shape = np.sqrt(shares)[:, None], matrix.shape
        self.mean = self._summed(shares)

    def variance(self) -> Tensor:
        """Stored values and zeros are summed apart, each about the mean, so nothing cancels."""
        stored, width = 0.0, self._shape[1]
        covered, counts = np.zeros(width), np.zeros(width, np.int64)
        for span, given in self._parts:
            part = _canonical(given)
            shares = np.repeat(self._shares[span], np.diff(part.indptr))
            stored += shares @ (part.data - self.mean[part.indices]) ** 2
            covered += np.bincount(part.indices, shares, width)
            counts += np.bincount(part.indices, minlength=width)
        zeros = np.where(counts < self._shape[0], np.maximum(1 - covered, 0), 0)
        return torch.tensor(stored + zeros @ self.mean**2, dtype=torch.float64, device="cpu")

    def codes(self, directions: Tensor) -> Tensor:
        """directions·Aᵀ."""
        columns = np.ascontiguousarray(directions.numpy().T)
        out = np.concatenate([part @ columns for _, part in self._parts])
        out -= self.mean @ columns
        return torch.from_numpy(np.multiply(out, self._roots, out=out)).T

    def sums(self, codes: Tensor) -> Tensor:
        """codes·A."""
        columns = np.multiply(codes.numpy().T, self._roots, order="C")
        columns -= self._shares[:, None] * columns.sum(0)  # which takes the mean off the rows
        return torch.from_numpy(self._summed(columns)).T

    def leading_codes(self, rank: int, tolerance: float, seed: int) -> Tensor:
        """A's first left singular vectors, as rows. It iterates on A's shorter side."""
        wide, size = self._shape[0] <= self._shape[1], min(self._shape)
        there, back = (self.sums, self.codes) if wide else (self.codes, self.sums)

        def step(vector: Array) -> Array:
            return back(there(torch.from_numpy(vector.reshape(1, -1)))).numpy().ravel()

        start = noise((size,), seed).double().numpy()
        if not (scale := np.abs(step(start)).max()):  # equal rows, where ARPACK cannot start
            return torch.zeros(0, self._shape[0], dtype=torch.float64, device="cpu")
        # ARPACK's test of convergence is absolute for small values.
        gram = LinearOperator((size, size), lambda vector: step(vector) / scale, dtype=np.float64)
        vectors = torch.from_numpy(eigsh(gram, rank, v0=start, tol=tolerance)[1]).T.flip(0)
        return orthonormal_rows(vectors if wide else self.codes(vectors))

    def _summed(self, columns: Array) -> Array:
        """Xᵀ·columns."""
        products = (part.T @ columns[span] for span, part in self._parts)
        total: Array = next(products)
        for product in products:
            total += product
        return total


def _parts(matrix: Any, most: float = math.inf) -> Iterator[tuple[slice, Any]]:
    """Views of at most so many rows. A product widens its matrix's values, so each holds few."""
    count, width = matrix.shape
    values = max(PIECE_VALUES // 4, 8 * width)  # which outweigh adding up the parts' sums
    for span in spans(0, count, max(int(min(values * count // max(matrix.nnz, 1), most)), 1)):
        starts = matrix.indptr[span.start : span.stop + 1]
        own = slice(starts[0], starts[-1])
        part = csr_array((span.stop - span.start, width))  # the constructor would copy a view
        part.data, part.indices = matrix.data[own], matrix.indices[own]
        part.indptr = starts - starts[0]
        yield span, part


def _canonical(part: Any) -> Any:
    """A float64 copy in which no place is stored twice."""
    (copy := part.astype(np.float64)).sum_duplicates()
    return copy
