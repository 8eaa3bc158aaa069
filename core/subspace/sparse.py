"""Sparse rows. Wide ones are only ever multiplied, so they cost what their stored values do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.sparse.linalg import ArpackError
from torch import Tensor

from eigenstream.core.accumulator import Accumulator
from eigenstream.core.devices import CPU, moved
from eigenstream.core.errors import NonFiniteRowError
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.lanczos import Products, canonical, parts
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.pieces import PIECE_VALUES, Fit, Pieces, sampled_places
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceSettings, sketch_height
from eigenstream.core.subspace.summary import Summary, pool
from eigenstream.core.subspace.truncation import condensed

_NARROW = 2048  # rows up to this width are scored as dense ones, where no difference cancels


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

    def sample(self) -> list[bytes]:
        """As they are stored, since even a few dense rows may be large."""
        rows = (canonical(self._matrix[i : i + 1]) for i in sampled_places(len(self)))
        return [r.indices.astype("i8").tobytes() + r.data.astype("f4").tobytes() for r in rows]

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
            squares = canonical(part).power(2).sum(1) - 2 * (part @ mean) + mean @ mean
            yield codes, (torch.from_numpy(squares) - codes.square().sum(1)).clamp_min(0)

    @isolated()
    def feed(
        self, method: SummaryRule, accumulator: Accumulator[Summary], weights: Tensor | None
    ) -> Accumulator[Summary]:
        before, settings = accumulator.count, method.settings
        if not (fresh := self._summary(settings, weights, seed=before)):
            return super().feed(method, accumulator, weights)
        both = pool([moved(accumulator.glance(), CPU), fresh], settings.dtype, tall=True)
        (after := method.accumulator()).restore(condensed(both, settings.height))
        return after

    @isolated()
    def fit(self, settings: SubspaceSettings, weights: Tensor | None, seed: int) -> Fit:
        # Lanczos needs no spare rows, so there are only those that later batches do.
        lean = replace(settings, height=sketch_height(settings.width, settings.rank))
        if not (summary := self._summary(lean, weights, seed)):
            return super().fit(settings, weights, seed)
        (accumulator := (method := SummaryRule(lean)).accumulator(seed)).restore(summary)
        spanning = replace(summary, lost=None)  # which add nothing along exact components
        return method, accumulator, method.solve({"": Contribution(spanning)}, None)

    def _summary(
        self, settings: SubspaceSettings, weights: Tensor | None, seed: int
    ) -> Summary | None:
        """A sketch by sparse products, unless dense pieces are as cheap, or are more precise."""
        own = np.ones(len(self)) if weights is None else weights.numpy()
        small = min(int(np.count_nonzero(own)), settings.width) < 3 * settings.height
        if settings.exact or settings.half_life or small:
            return None
        self._refuse_non_finite(weights)
        rows = Products(self._matrix if own.all() else self._matrix[own > 0], own[own > 0])
        try:
            return rows.summary(settings, seed) if rows.resolves(settings) else None
        except ArpackError:  # as may happen when very many variances are equal
            return None

    def _projected(self, subspace: Subspace) -> Iterator[tuple[slice, Any, Tensor]]:
        """Each part of the rows, with its float64 codes."""
        basis = np.ascontiguousarray(subspace.components.numpy().T, np.float64)
        offset = subspace.mean.double().numpy() @ basis
        for span, part in parts(self._matrix, PIECE_VALUES // max(basis.shape[1], 1)):
            yield span, part, torch.from_numpy(part @ basis - offset)

    def _refuse_non_finite(self, weights: Tensor | None) -> None:
        for span, part in parts(self._matrix):
            places = np.flatnonzero(~np.isfinite(part.data))
            rows = span.start + np.searchsorted(part.indptr, places, "right") - 1
            if len(rows := rows if weights is None else rows[weights.numpy()[rows] > 0]):
                raise NonFiniteRowError(int(rows[0]))
