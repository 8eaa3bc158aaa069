"""The exact summary: the whole covariance."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from eigenstream.core.devices import CPU, fast_bfloat16
from eigenstream.core.linalg.moments import moment_sums, rough_mean, sample
from eigenstream.core.linalg.precision import fits_float32, working_type
from eigenstream.core.subspace.accumulator import SummaryAccumulator
from eigenstream.core.subspace.summary import Summary, pool, refuse_overflow

# float32 products blur a variance by about 1e-7 of the mean channel's. One that is at least this
# share of the mean channel's is therefore good to 1e-4.
RESOLVED_SHARE = 1e-3
# A CPU rounds each block's sums to bfloat16 too, which blurs by up to 1e-3 of the covariance's
# typical row. Over this many rows, a variance of that share of such a row is good to about 1e-3.
_BFLOAT16_SHARE, _BFLOAT16_ROWS = 1e-2, 1 << 15
_BFLOAT16_WIDTH = 1024  # from which its products repay the conversions
_GPU_WIDTH = 128  # up to which a GPU sums in float64 in less time than a proof takes


class Covariance(SummaryAccumulator):
    """Sums the covariance in float64, by the pairwise updates of Chan, Golub and LeVeque (1979).

    Given `rank`, a piece's products run in bfloat16 or float32 when that provably resolves the
    first `rank` variances and the residual. Without it they always run in float64.
    """

    def __init__(self, width: int, half_life: float | None = None, rank: int | None = None) -> None:
        # Fewer rows than the width take less room than their covariance does.
        super().__init__(width, max(width, 256), half_life)
        self._rank = rank or 0
        # Those that have not yet failed. At rank 0 it is not known which variances will matter.
        self._types: tuple[torch.dtype, ...] = ()
        if rank is not None:
            self._types = (torch.bfloat16, torch.float32) if rank else (torch.float32,)
        self._floor = 0.0  # a lower bound on the variance that matters, times its weight
        self._sum = Summary.empty(width)

    def restore(self, statistics: Summary) -> None:
        self._sum, self._counted = statistics, statistics.count

    def _piece_size(self) -> int:
        """Each piece costs several passes over d×d sums and, on a GPU, a wait."""
        return max(1 << 16, 32 * self.width, 0 if self.device == CPU else (1 << 26) // self.width)

    def _take(self, rows: Tensor, finite: bool) -> int:
        # A proof waits for the device, which rows that are known to be finite need not do.
        provable = rows.ndim == 2 and (rows.is_cpu or (not finite and self.width > _GPU_WIDTH))
        narrow = provable and working_type(rows.dtype) == torch.float32
        for dtype in self._narrow_types(rows) if narrow else ():
            if not fits_float32(float((piece := dense_summary(rows, dtype)).variance)):
                break
            if self._resolves(total := pool([self._sum, piece]), dtype):
                self._sum = total
                return len(rows)
            self._types = self._types[self._types.index(dtype) + 1 :]
        if len(rows := rows if finite else self._usable(rows)):
            piece = dense_summary(rows, torch.float64)
            refuse_overflow(piece.variance, rows.dtype)
            self._sum = pool([self._sum, piece])
        return len(rows)

    def _take_weighted(self, piece: Summary, weights: Tensor, dtype: torch.dtype) -> None:
        self._sum = pool([self._sum, replace(piece, matrix=piece.covariance(), dense=True)])

    def _narrow_types(self, rows: Tensor) -> tuple[torch.dtype, ...]:
        """Those worth trying. A sample shows for little work whether bfloat16 stands a chance."""
        large = len(rows) >= _BFLOAT16_ROWS and self.width >= _BFLOAT16_WIDTH
        if torch.bfloat16 not in self._types or not (large and fast_bfloat16(rows.device)):
            return tuple(dtype for dtype in self._types if dtype != torch.bfloat16)
        if not self._floor:
            trial = dense_summary(sample(rows, 4096), torch.bfloat16)
            in_range = fits_float32(float(trial.variance))
            if not (in_range and self._bound(trial) >= _least(trial, torch.bfloat16)):
                self._types = self._types[1:]
        return self._types

    def _resolves(self, total: Summary, dtype: torch.dtype) -> bool:
        """Whether the variance after the first `rank` is large enough for such products."""
        if self._floor < (needed := total.weight * _least(total, dtype)):
            self._floor = total.weight * self._bound(total)
        return self._floor >= needed

    def _bound(self, summary: Summary) -> float:
        """By Cauchy's interlacing theorem, any principal submatrix bounds that variance from below.

        That of the busiest channels, with some to spare, gives a good bound for little work.
        """
        rank, matrix = self._rank, summary.matrix
        busiest = matrix.diagonal().topk(min(self.width, rank + rank // 4 + 64)).indices
        values = torch.linalg.eigvalsh(matrix[busiest][:, busiest])
        return float(values[max(len(values) - rank - 1, 0)])

    def _fade(self, factor: float) -> None:
        self._sum = self._sum.faded(factor)
        self._floor *= factor

    def _summarise(self, held: list[Summary]) -> Summary:
        total = pool([self._sum, *held])
        tall = total.height > self.width
        return replace(total, matrix=total.covariance(), dense=True) if tall else total


def _least(summary: Summary, dtype: torch.dtype) -> float:
    """The least variance that such products resolve."""
    if dtype == torch.float32:
        return RESOLVED_SHARE * float(summary.variance) / summary.width
    return (
        _BFLOAT16_SHARE * float(torch.linalg.matrix_norm(summary.matrix)) / math.sqrt(summary.width)
    )


def dense_summary(rows: Tensor, dtype: torch.dtype) -> Summary:
    """The dense summary of a piece. Its sums are about the mean of a sample, so none cancels."""
    rough = dtype == torch.bfloat16  # which rounds a constant offset the same way in every block
    shift = rough_mean(rows, 2048 if rough else 32).to(working_type(dtype))
    total, products = moment_sums(rows, shift, rough=rough)
    offset = total / len(rows)
    covariance = products.div_(len(rows)).addcmul_(
        offset[..., None], offset[..., None, :], value=-1
    )
    variance = torch.linalg.vector_norm(covariance.diagonal(dim1=-2, dim2=-1), 1, -1)
    return Summary(len(rows), float(len(rows)), shift + offset, variance, covariance, dense=True)
