"""The sketch of a sparse matrix, from products with it alone."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from eigenstream.core.linalg.decompose import orthonormal_rows, outside
from eigenstream.core.linalg.draws import noise
from eigenstream.core.linalg.graded import BLURRED
from eigenstream.core.linalg.precision import fits_float32
from eigenstream.core.subspace.lost import draw_signs
from eigenstream.core.subspace.pieces import PIECE_VALUES, spans
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary, refuse_overflow

Array = NDArray[np.float64]


class Products:
    """With A = diag(√shares)·(X − mean), which is never formed. AᵀA is the covariance."""

    def __init__(self, matrix: Any, weights: Array) -> None:
        self._parts, (self._count, self._width) = list(parts(matrix)), matrix.shape
        self._weight, self._shares = float(weights.sum()), weights / weights.sum()
        self._roots, self._mean = np.sqrt(self._shares)[:, None], self._summed(self._shares)
        self._few = max(PIECE_VALUES // self._width, 1)  # dense rows to form at a time

    def resolves(self, settings: SubspaceSettings) -> bool:
        """Whether no column's spread or mean, such as a timestamp's, would blur the others."""
        busiest = np.sort(self._variances)[-settings.rank - 1 :]
        # Taking the mean off a product loses digits only as its size does, and not as its square.
        offset = np.abs(self._mean).max() ** 2 * (BLURRED if settings.center else 1)
        blur = BLURRED * max(busiest[-1], offset)
        return bool(busiest[-1] > 0 and busiest[busiest > 0][0] > blur)

    def summary(self, settings: SubspaceSettings, seed: int) -> Summary:
        """Its rows span the leading components exactly. The others are for later batches."""
        variance = torch.from_numpy(self._variances).sum()
        refuse_overflow(variance, settings.dtype)
        left = self._leading_codes(settings, seed)
        spare = noise((settings.height - len(left), self._count), seed).double()
        steps = (self._codes(self._sums(few)) for few in outside(spare, left).split(self._few))
        spare = torch.cat([*steps])  # one power step
        left = orthonormal_rows(torch.cat([left, spare]))
        factor = self._stored_sums(left, settings.dtype)
        rough = torch.bfloat16 if fits_float32(float(variance)) else settings.dtype
        lost = self._stored_sums(outside(draw_signs(self._count, seed, left).T, left), rough)
        mean = torch.from_numpy(self._mean)
        return Summary(self._count, self._weight, mean, variance, factor, lost=lost)

    @cached_property
    def _variances(self) -> Array:
        """Of the columns. Stored values and zeros are summed about the mean, so none cancels."""
        stored, covered, counts = np.zeros((3, self._width))
        for span, given in self._parts:
            part = canonical(given)
            columns, shares = part.indices, np.repeat(self._shares[span], np.diff(part.indptr))
            squares = shares * (part.data - self._mean[columns]) ** 2
            for total, values in ((stored, squares), (covered, shares), (counts, None)):
                total += np.bincount(columns, values, self._width)
        zeros = np.where(counts < self._count, np.maximum(1 - covered, 0), 0)
        variances: Array = stored + zeros * self._mean**2
        return variances

    def _leading_codes(self, settings: SubspaceSettings, seed: int) -> Tensor:
        """A basis of the components' centred codes, by Lanczos's method on A's shorter side."""
        wide, size = self._count <= self._width, min(self._count, self._width)
        there, back = (self._sums, self._codes) if wide else (self._codes, self._sums)
        scale = float(self._variances.max())  # ARPACK judges small values by their absolute error

        def step(vector: Array) -> Tensor:
            image = there(torch.from_numpy(vector.reshape(1, -1)), settings.center)
            return back(image, settings.center)[0] / scale

        gram = LinearOperator((size, size), lambda vector: step(vector).numpy(), dtype=np.float64)
        start, tolerance = noise((size,), seed).double().numpy(), 0 if settings.float64 else 1e-7
        vectors = torch.from_numpy(eigsh(gram, settings.rank, v0=start, tol=tolerance)[1]).T.flip(0)
        roots = torch.from_numpy(self._roots).T
        return orthonormal_rows(outside(vectors, roots) if wide else self._codes(vectors))

    def _codes(self, directions: Tensor, center: bool = True) -> Tensor:
        """directions·Aᵀ."""
        columns = np.ascontiguousarray(directions.numpy().T)
        out = np.concatenate([part @ columns for _, part in self._parts])
        if center:
            out -= self._mean @ columns
        return torch.from_numpy(np.multiply(out, self._roots, out=out)).T

    def _sums(self, codes: Tensor, center: bool = True) -> Tensor:
        """codes·A."""
        columns = np.multiply(codes.numpy().T, self._roots, order="C")
        if center:
            columns -= self._shares[:, None] * columns.sum(0)
        return torch.from_numpy(self._summed(columns)).T

    def _stored_sums(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        out = codes.new_empty(len(codes), self._width, dtype=dtype)
        for few, own in zip(codes.split(self._few), out.split(self._few), strict=True):
            own.copy_(self._sums(few))
        return out

    def _summed(self, columns: Array) -> Array:
        """Xᵀ·columns."""
        products = (part.T @ columns[span] for span, part in self._parts)
        total: Array = next(products)
        for product in products:
            total += product
        return total


def parts(matrix: Any, most: float = math.inf) -> Iterator[tuple[slice, Any]]:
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


def canonical(part: Any) -> Any:
    """A float64 copy in which no place is stored twice."""
    (copy := part.astype(np.float64)).sum_duplicates()
    return copy
