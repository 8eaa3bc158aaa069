"""The exact summary: the whole covariance."""

from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.linalg.moments import moment_sums
from eigenstream.core.linalg.precision import fits_float32, working_type
from eigenstream.core.subspace.accumulator import SummaryAccumulator
from eigenstream.core.subspace.summary import Summary, pool

# float32 products blur a variance by about 1e-7 of the mean channel's. One that is at least this
# share of the mean channel's is therefore good to 1e-4.
RESOLVED_SHARE = 1e-3


class Covariance(SummaryAccumulator):
    """Sums the covariance in float64, by the pairwise updates of Chan, Golub and LeVeque (1979).

    Given `rank`, a piece's products run in float32 when that provably leaves the first `rank`
    variances and the residual good to about 1e-4. Without it they always run in float64.
    """

    def __init__(self, width: int, half_life: float | None = None, rank: int | None = None) -> None:
        # Fewer rows than the width take less room than their covariance does.
        super().__init__(width, max(width, 256), half_life)
        self._rank = rank
        self._floor = 0.0  # a lower bound on the variance that matters, times its weight
        self._sum = Summary.empty(width)

    def restore(self, statistics: Summary) -> None:
        self._sum, self.count = statistics, statistics.count

    def _piece_size(self) -> int:
        return max(1 << 16, 32 * self.width)  # each piece costs several passes over d×d sums

    def _take(self, rows: Tensor, mask: Tensor | None) -> int:
        rows = rows if mask is None else rows[mask]
        if self._rank is not None and working_type(rows.dtype) == torch.float32 and len(rows):
            piece = _dense(rows, torch.float32)
            if fits_float32(piece.variance):
                if self._resolves(total := pool([self._sum, piece]), self._rank):
                    self._sum = total
                    return len(rows)
                self._rank = None
        if len(rows := self._usable(rows, None)):
            self._sum = pool([self._sum, _dense(rows, torch.float64).checked()])
        return len(rows)

    def _resolves(self, total: Summary, rank: int) -> bool:
        """Whether the variance after the first `rank` is large enough for float32 products.

        By Cauchy's interlacing theorem, any principal submatrix bounds it from below. That of the
        busiest channels, with some to spare, gives a good bound for little work.
        """
        needed = RESOLVED_SHARE * total.weight * total.variance / self.width
        if self._floor < needed:
            busiest = total.matrix.diagonal().topk(min(self.width, rank + rank // 4 + 64)).indices
            values = torch.linalg.eigvalsh(total.matrix[busiest][:, busiest])
            self._floor = total.weight * float(values[max(len(values) - rank - 1, 0)])
        return self._floor >= needed

    def _fade(self, factor: float) -> None:
        self._sum = self._sum.faded(factor)
        self._floor *= factor

    def _summarise(self, held: list[Summary]) -> Summary:
        total = pool([self._sum, *held])
        tall = len(total.matrix) > self.width
        return replace(total, matrix=total.covariance(), dense=True) if tall else total


def _dense(rows: Tensor, dtype: torch.dtype) -> Summary:
    """The dense summary of a piece. Its sums are about the mean of 32 rows, so none cancels."""
    shift = Summary.of(rows[:: max(1, len(rows) // 32)]).mean.to(dtype)
    total, products = moment_sums(rows, shift)
    offset = total / len(rows)
    covariance = products.addr_(offset, offset, beta=1 / len(rows), alpha=-1)
    variance = max(float(covariance.trace()), 0.0)
    return Summary(len(rows), float(len(rows)), shift + offset, variance, covariance, dense=True)
