"""The exact summary: the whole covariance."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.linalg.decompose import exceeds
from eigenstream.core.linalg.moments import moment_sums
from eigenstream.core.linalg.precision import fits_float32, working_type
from eigenstream.core.subspace.accumulator import Condenser, check_range
from eigenstream.core.subspace.summary import Summary, pool

_SAFE = 1e-3  # float32 products blur a variance by about 1e-7 of the mean channel's


class Covariance(Condenser):
    """Sums the covariance in float64.

    Given `rank`, a piece's products run in float32 when that provably leaves the first `rank`
    variances and the residual good to about 1e-4. Without it they always run in float64.
    """

    def __init__(self, width: int, half_life: float | None = None, rank: int | None = None) -> None:
        super().__init__(width, max(width, 256, (1 << 16) // max(width, 16)), half_life)
        self._rank = rank
        self._floor = 0.0  # a lower bound on the variance that matters, times its weight
        self._sum = Summary.empty(width)

    def _piece_size(self) -> int:
        return max(1 << 16, 32 * self.width)  # each piece costs several passes over d×d sums

    def _take(self, rows: Tensor, keep: Tensor | None) -> int:
        rows = rows if keep is None else rows[keep]
        if self._rank is not None and working_type(rows.dtype) == torch.float32 and len(rows):
            piece = _dense(rows, torch.float32)
            if fits_float32(piece.variance):
                if self._resolves(total := pool([self._sum.to(rows.device), piece]), self._rank):
                    self._sum = total
                    return len(rows)
                self._rank = None
        if len(rows := self._usable(rows, None)):
            piece = _dense(rows, torch.float64)
            check_range(piece.variance)
            self._sum = pool([self._sum.to(rows.device), piece])
        return len(rows)

    def _resolves(self, total: Summary, rank: int) -> bool:
        """By interlacing, a principal submatrix bounds the variance after `rank` from below."""
        needed = _SAFE * total.weight * total.variance / self.width
        if self._floor < needed:
            busiest = total.matrix.diagonal().topk(min(self.width, rank + rank // 4 + 64)).indices
            among = total.matrix[busiest][:, busiest]
            if exceeds(among[: rank + 1, : rank + 1], 2 * needed / total.weight):  # the quick way
                self._floor = 2 * needed
            elif len(among) > rank + 1:
                self._floor = total.weight * float(torch.linalg.eigvalsh(among)[-rank - 1])
        return self._floor >= needed

    def _fade(self, factor: float) -> None:
        self._sum = self._sum.faded(factor)
        self._floor *= factor

    def _summarise(self, held: list[Summary]) -> Summary:
        total = pool([self._sum.to(held[0].mean.device), *held]) if held else self._sum
        tall = len(total.matrix) > self.width
        return replace(total, matrix=total.covariance(), dense=True) if tall else total

    def _restore(self, summary: Summary) -> None:
        self._sum = summary


def _dense(rows: Tensor, dtype: torch.dtype) -> Summary:
    """The dense summary of a piece, about a shift taken from rows spread through it."""
    shift = Summary.of(rows[:: max(1, len(rows) // 32)]).mean.to(dtype)
    total, products = moment_sums(rows, shift)
    offset = total / len(rows)
    covariance = products.addr_(offset, offset, beta=1 / len(rows), alpha=-1)
    variance = max(float(covariance.trace()), 0.0)
    return Summary(len(rows), float(len(rows)), shift + offset, variance, covariance, dense=True)
