"""The worker's side of the plain rule: the covariance gradient of the latest batch."""

from dataclasses import dataclass, replace

from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.linalg.precision import finite_rows, working_type
from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary, pool, refuse_overflow
from eigenstream.core.subspace.tracking import LiveBasis


@dataclass(frozen=True)
class Gradient:
    """H = −2·W·XᵀX/b, for a batch of b rows at the basis that the worker last pulled."""

    count: int
    matrix: Tensor


class GradientAccumulator(Accumulator[Summary]):
    """Keeps the latest batch's gradient, and all the rows' count, mean and total variance."""

    def __init__(self, settings: SubspaceSettings) -> None:
        self._settings, self._start = settings, LiveBasis.start(settings)
        self._sum = Summary.empty(settings.width)

    def _add(self, batch: Batch, live: LiveBasis | None) -> None:
        given = batch.rows if batch.mask is None else batch.rows[batch.mask]
        rows = given[finite_rows(given)]
        self.dropped += len(given) - len(rows)
        if len(rows):
            fresh, at = Summary.of(rows), live or self._start
            refuse_overflow(fresh.variance, rows.dtype)
            centre = fresh.mean if self._settings.center and not live else at.mean.to(rows.device)
            basis = at.basis.to(rows.device, self._settings.dtype)
            shifted = (rows.to(working_type(rows.dtype)) - centre.to(basis)).to(basis)
            cross = matmul(matmul(basis, shifted.T), shifted)
            self.gradient = Gradient(len(rows), cross * (-2 / len(rows)))
            self.restore(pool([self._sum, replace(fresh, matrix=fresh.matrix[:0])]))

    def fade(self, rows: int) -> None:
        """A gradient is one batch's, which is aged where it is used."""

    def snapshot(self) -> Summary:
        return self._sum

    def restore(self, statistics: Summary) -> None:
        self._sum = replace(statistics, matrix=statistics.matrix[:0], dense=False)
        self.count = statistics.count
