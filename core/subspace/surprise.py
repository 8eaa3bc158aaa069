"""Judging how well a test matrix fitted a batch, on the host, from a few of the scan's figures."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.linalg.precision import fits_float32, working_type
from eigenstream.core.subspace.accumulator import Figures
from eigenstream.core.subspace.nystrom import LEAST_RESIDUAL, TestMatrix, scouts_among
from eigenstream.core.subspace.scan import CODES, Scan

# A batch is a surprise if any row of the matrix finds this many times its variance,
DIRECTION_RATIO = 16.0
MISSED_RATIO = 3.0  # or if the scouts together find this many times theirs,
# or if the matrix misses this many times as much of one row as of a usual row, and that is the
# given share of all that the k-th component holds. A long batch would hide it from the scouts.
ROW_OUTLIER_RATIO, ROW_OUTLIER_SHARE = 16.0, 0.25


Array = NDArray[np.float64]


@dataclass(frozen=True)
class Verdict:
    """How a test matrix fitted a batch. The numbers are the worst of the streams scanned."""

    calm: bool  # no direction and no row is a surprise
    precise: bool  # the products' type was wide enough
    missed: Array  # each stream's variance along a direction that the matrix is not aimed along
    rise: float  # that, over its usual size
    stray: float  # the share of a scout's codes that other rows' explain, beyond chance
    residual: float  # the share of the variance that lies past the k-th component


@dataclass(frozen=True)
class Findings(Figures):
    """What a verdict needs. It is small, so that it is quick to copy from a device."""

    size: Tensor  # here the energy of all the rows that count
    unseen: Tensor  # the most energy that one row has outside the test matrix
    found: Tensor  # the energy along each row of the test matrix
    overlaps: Tensor  # of each scout's codes with each row's
    variances: Tensor  # that the matrix's rows had when it was aimed

    @classmethod
    def of(cls, scan: Scan, matrix: TestMatrix) -> Findings:
        gram = scan.sums.gram[..., CODES, 1:]
        overlaps = gram[..., -scouts_among(gram.shape[-1]) :, :]
        found = gram.diagonal(dim1=-2, dim2=-1)
        return cls(scan.sums.energy, scan.unseen, found, overlaps, matrix.variances)

    def finite(self, marked: NDArray[np.bool_]) -> bool:
        return bool(np.isfinite(self.size.numpy()).all())

    @np.errstate(all="ignore")  # rows that are not finite fail each test
    def verdict(
        self, matrix: TestMatrix, count: int, rank: int, weight: float, usual: Array | None
    ) -> Verdict:
        """For `count` rows, after others of this `weight`, of which the matrix `usual`ly missed."""
        parts = self.size, self.unseen, self.found, self.overlaps, self.variances
        energy, unseen, found, overlaps, variances = (p.numpy().astype(np.float64) for p in parts)
        (height, width), dtype = matrix.rows.shape[-2:], matrix.rows.dtype
        scouts, unseen = scouts_among(height), unseen[..., None]
        variance = energy[..., None] / count + 1e-290
        rounding = 100 * torch.finfo(working_type(dtype)).eps ** 2 * variance  # ten times over
        found = found / count + rounding
        missed = found[..., -scouts:].mean(-1, keepdims=True)
        if usual is None:  # these very rows aimed the matrix, which fits them too well
            overfit = 4 * height / count
            usual = missed = missed * (1 + overfit) if overfit <= 1 else variance / width

        expected = np.concatenate([np.maximum(variances, usual), usual.repeat(scouts, -1)], -1)
        last = weight * expected[..., rank - 1 : rank]
        bearable = np.maximum(ROW_OUTLIER_RATIO * width * usual, ROW_OUTLIER_SHARE * last)
        rise = float((missed / usual).max())
        calm = (found <= DIRECTION_RATIO * expected).all() and (unseen <= bearable).all()

        outside = (width - height + scouts) * found[..., -scouts:].mean(-1)
        beyond = found[..., rank:-scouts].sum(-1) + outside
        residual = float((beyond / np.maximum(variance[..., 0], variances.sum(-1))).min())
        in_range = np.isfinite(variance).all() if dtype == torch.float64 else fits_float32(variance)
        precise = bool(in_range) and residual >= LEAST_RESIDUAL[dtype]

        spread = np.sqrt(count * found)
        correlations = overlaps / spread[..., -scouts:, None] / spread[..., None, :]
        stray = float((correlations**2).sum((-2, -1)).max()) / scouts - 1 - height / count
        return Verdict(bool(calm) and rise <= MISSED_RATIO, precise, missed, rise, stray, residual)
