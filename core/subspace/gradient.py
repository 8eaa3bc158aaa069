"""The worker's side of the plain rule: the covariance gradient of the latest batch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from eigenstream.core.linalg.polar import starting_basis
from eigenstream.core.subspace.accumulator import Condenser, check_range
from eigenstream.core.subspace.scan import scan
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary, pool


@dataclass(frozen=True)
class Gradient:
    """H = −2·W·XᵀX/b, for a batch of b rows at the basis that the worker last pulled."""

    count: int
    matrix: Tensor


class Plain(Condenser):
    """Its summary has a count, a mean and a total variance, and no rows."""

    def __init__(self, settings: SubspaceSettings) -> None:
        super().__init__(settings.width, 1, None)
        self._settings = settings
        self._sum = Summary.empty(settings.width)
        self._basis = starting_basis(settings.rank, settings.width)
        self._centre: Tensor | None = None if settings.center else self._sum.mean
        self.gradient: Gradient | None = None

    def aim(self, basis: Tensor, mean: Tensor) -> None:
        self._basis, self._centre = basis, mean

    def _piece_size(self) -> int:
        return self._span

    def _take(self, rows: Tensor, keep: Tensor | None) -> int:
        if len(rows := self._usable(rows, keep)):
            batch = Summary.of(rows)
            check_range(batch.variance)
            centre = batch.mean if self._centre is None else self._centre.to(rows.device)
            basis = self._basis.to(rows.device, self._settings.dtype)
            self.gradient = Gradient(
                len(rows), scan(rows, None, centre, basis).cross * (-2 / len(rows))
            )
            total = pool([self._sum.to(rows.device), replace(batch, matrix=batch.matrix[:0])])
            self._restore(total)
        return len(rows)

    def _fade(self, factor: float) -> None:
        """A cache holds one batch, which the server alone ages."""

    def _summarise(self, held: list[Summary]) -> Summary:
        return self._sum

    def _restore(self, summary: Summary) -> None:
        self._sum = replace(summary, matrix=summary.matrix[:0], dense=False)
