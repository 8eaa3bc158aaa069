"""The rows that a sketch scans its input against, and the summary that a scan gives."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.devices import fast_bfloat16
from eigenstream.core.linalg.decompose import cholesky_qr, descending_eigh
from eigenstream.core.linalg.precision import fits_float32, noise, working_type
from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace.scan import Sums
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary

RANDOM_ROWS = 8  # of the test matrix, which sample the directions that it is not aimed along
# A piece is a surprise, and gets a second look, in three cases.
# The random rows find this many times the variance that they should. Over a thousand rows, chance
# moves that by a few per cent.
RESIDUAL_RATIO = 1.5
# Any one row of the matrix finds this many times its variance, or four times its spread.
DIRECTION_RATIO = 16.0
# The matrix misses this many times as much of one row as of a usual row, and that is the given
# share of all that the k-th component holds. A long piece would hide it from the random rows.
ROW_OUTLIER_RATIO, ROW_OUTLIER_SHARE = 16.0, 0.25
# The least residual share that bfloat16's noise, 1e-6 of the variance, leaves intact. Over many
# blocks that noise averages out, so a long stream can bear less.
BFLOAT16_RESIDUAL, BFLOAT16_RESIDUAL_WHEN_LONG, LONG = 5e-3, 1e-3, 8192

# Eigenvalues of the codes' correlation below this are rounding, which whitening would amplify.
_RESOLUTION = {torch.bfloat16: 1e-2, torch.float32: 1e-3, torch.float64: 1e-12}


@dataclass(frozen=True)
class TestMatrix:
    """Orthonormal `rows`, in the type that the products run in, and what each should find."""

    rows: Tensor
    shift: Tensor  # near the mean, and taken off the data before any product
    expected: Tensor  # the variance along each row
    most_unseen: float  # the energy that one row of data may have outside the matrix

    @classmethod
    def along(
        cls,
        summary: Summary,
        mean: Tensor,
        like: Tensor,
        settings: SubspaceSettings,
        *,
        seed: int,
        weight: float,
        long: bool,
    ) -> TestMatrix:
        """Aimed along a summary's rows, in the narrowest type that is safe for rows `like` these.

        `weight` is that of all the rows so far. `long` says that rounding will average out.
        """
        size, width = settings.height, settings.width
        known = summary.matrix[: size if size == width else size - RANDOM_ROWS].double()
        variances = torch.linalg.vector_norm(known, dim=1).square()
        dtype = working_type(like.dtype) if fits_float32(summary.variance) else torch.float64
        unit = (known * variances.rsqrt().nan_to_num(posinf=0)[:, None]).to(dtype)
        random_rows = noise(size - len(known), width, seed).to(unit)
        rows = cholesky_qr(torch.cat([unit, random_rows]))

        missed = max(summary.variance - float(variances.sum()), 0.0) / max(width - len(known), 1)
        missed *= 1 + 4 * size / max(summary.weight, 1)  # it fits the rows that aimed it too well
        expected = torch.cat([variances, variances.new_zeros(len(random_rows))]).clamp_min(missed)
        expected += 100 * torch.finfo(dtype).eps ** 2 * summary.variance  # rounding, ten times over
        residual = summary.variance - float(variances[: settings.rank].sum())
        least = BFLOAT16_RESIDUAL_WHEN_LONG if long else BFLOAT16_RESIDUAL
        roomy = fits_float32(summary.variance) and residual > least * summary.variance
        if roomy and fast_bfloat16(like.device):
            rows = rows.bfloat16()
        last = weight * float(expected[settings.rank - 1])
        unseen = max(ROW_OUTLIER_RATIO * missed * width, ROW_OUTLIER_SHARE * last)
        return cls(rows, mean.to(working_type(like.dtype)).double(), expected, unseen)

    def surprised_by(self, sums: Sums) -> bool:
        found = sums.code_gram.diagonal() / max(sums.weight, 1)
        residual, due = found[-RANDOM_ROWS:].sum(), self.expected[-RANDOM_ROWS:].sum()
        usual = (found <= DIRECTION_RATIO * self.expected).all() & (
            residual <= RESIDUAL_RATIO * due
        )
        return not (math.isfinite(sums.energy) and sums.unseen <= self.most_unseen and usual)

    def sums_for(self, summary: Summary) -> Sums:
        """What the rows behind a summary add to a round, if the test matrix was aimed along it.

        Any codes give a projection, so each of its rows counts on its own row of the matrix alone.
        """
        rows, factor, weight = self.rows.double(), summary.matrix.double(), summary.weight
        offset = summary.mean - self.shift
        code_mean, codes = rows @ offset, rows.new_zeros(len(rows))
        codes[: len(factor)] = torch.linalg.vecdot(factor, rows[: len(factor)])
        cross = torch.outer(weight * code_mean, offset)
        cross[: len(factor)].addcmul_(codes[: len(factor), None], factor, value=weight)
        return Sums(
            count=summary.count,
            dropped=0,
            weight=weight,
            energy=weight * (summary.variance + float(offset @ offset)),
            total=weight * offset,
            code_total=weight * code_mean,
            code_gram=weight * codes.square().diag().addr_(code_mean, code_mean),
            cross=cross,
        )

    def nystrom(self, sums: Sums, dtype: torch.dtype = torch.float64) -> Summary:
        """F = (YᵀY)^(−1/2)·YᵀX, about the rows' own mean: a projection of X, whatever Y is."""
        if sums.weight < 1e-20:  # faded out of the sums' range
            return replace(Summary.empty(len(self.shift), self.shift.device), count=sums.count)
        offset, code_mean = sums.total / sums.weight, sums.code_total / sums.weight
        cross = sums.cross.to(dtype) / sums.weight
        cross.addr_(code_mean.to(dtype), offset.to(dtype), alpha=-1)
        spread = sums.code_gram / sums.weight
        scale = spread.diagonal().rsqrt().nan_to_num(posinf=0)
        correlation = spread.addr(code_mean, code_mean, alpha=-1) * scale * scale[:, None]
        values, vectors = descending_eigh(correlation)
        gains = torch.where(values > _RESOLUTION[self.rows.dtype], values.rsqrt(), 0)
        factor = matmul((gains[:, None] * vectors * scale).to(dtype), cross)
        variance = max(sums.energy / sums.weight - float(offset.square().sum()), 0.0)
        return Summary(sums.count, sums.weight, self.shift + offset, variance, factor)
