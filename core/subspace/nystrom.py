"""The rows that a sketch scans its input against, and the summary that a scan gives."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.devices import fast_bfloat16
from eigenstream.core.linalg.decompose import inverse_factor, orthonormal_rows, whitener
from eigenstream.core.linalg.draws import noise
from eigenstream.core.linalg.precision import wider, working_type
from eigenstream.core.linalg.products import gram, matmul
from eigenstream.core.subspace.scan import CODES, ONE, SIGNS, Sums, scan_block
from eigenstream.core.subspace.summary import Summary, energy
from eigenstream.core.subspace.truncation import largest_rows

# The least share of the variance, past the k-th component, that each type's rounding leaves intact.
LEAST_RESIDUAL = {torch.bfloat16: 5e-4, torch.float32: 1e-6, torch.float64: 0.0}
LONG = 8192  # rows over which bfloat16's noise averages out
# Correlations this near to 1 are within the rounding of a product, which whitening would amplify.
_RIDGE = {torch.bfloat16: 1e-3, torch.float32: 1e-7, torch.float64: 1e-11}


def products_for(like: Tensor, residual: float, weight: float) -> torch.dtype:
    """The narrowest safe type, for rows with this residual share in a stream of this weight."""
    if like.dtype == torch.float64:
        return torch.float64
    roomy = residual > (2 if weight >= LONG else 10) * LEAST_RESIDUAL[torch.bfloat16]
    return torch.bfloat16 if roomy and fast_bfloat16(like.device) else torch.float32


def scouts_among(height: int) -> int:
    """How many of a test matrix's rows are random, to sample what it is not aimed along."""
    return min(8, max(height // 3, 1))


@dataclass(frozen=True)
class TestMatrix:
    """Orthonormal `rows`, in the type that the products run in, and what they were aimed along."""

    rows: Tensor
    shift: Tensor  # near the mean, and taken off the data before any product
    variances: Tensor  # along each row but the scouts
    weight: float  # of the rows that gave those

    @classmethod
    def along(cls, summary: Summary, dtype: torch.dtype, seed: int, *, settled: bool) -> TestMatrix:
        """Aimed along a summary's largest rows. If `settled`, those are nearly orthogonal."""
        scouts, wide = scouts_among(summary.height), summary.matrix.dtype
        known = largest_rows(summary.matrix, summary.height - scouts)
        lengths = torch.linalg.vector_norm(known, dim=-1, keepdim=True)
        random_rows = noise((*known.shape[:-2], scouts, summary.width), seed, known.device)
        rows = torch.cat([known / lengths.clamp_min(torch.finfo(wide).tiny), random_rows], -2)
        if settled:
            overlap = gram(rows.to(wider(dtype))).double()
            rows = matmul(inverse_factor(overlap, _ridge(overlap, dtype)).to(dtype), rows.to(dtype))
        else:
            rows = orthonormal_rows(rows)
        shift, variances = summary.mean.to(working_type(dtype)), lengths[..., 0].square()
        return cls(rows.to(dtype), shift, variances, summary.weight)

    def sums_for(self, summary: Summary, seed: int) -> Sums:
        """What a scan of the rows behind a summary would give, as far as the summary knows."""
        root, wide = math.sqrt(summary.weight), working_type(self.rows.dtype)
        offset = (summary.mean - self.shift)[..., None, :].to(wide)
        block = torch.cat([summary.matrix.to(wide), offset], -2).mul_(root)
        ones = block.new_zeros(summary.height + 1)
        ones[-1].fill_(root)
        sums = scan_block(block, ones, ones, self.rows.to(wide), seed).sums
        total = summary.weight * (summary.variance + energy(offset.double()))
        sums = Sums(summary.count, summary.weight, total, sums.cross, sums.gram)
        return with_lost(sums, summary)

    def nystrom(self, sums: Sums) -> Summary:
        """F = (YᵀY)^(−1/2)·YᵀX, about the rows' own mean: a projection of X, whatever Y is."""
        weight, wide = sums.weight, sums.cross.dtype
        totals, small = sums.gram[..., :1], sums.gram[..., 1:].double()
        offset = sums.cross[..., ONE, :] / weight
        cross = sums.cross.addcmul(totals.to(wide), offset, value=-1)
        ridge = _ridge(small[..., CODES, :], self.rows.dtype)
        small = small.addcmul(totals, small[..., ONE, :], value=-1 / weight)
        whiten = whitener(small[..., CODES, :], ridge)
        factor = matmul((whiten / math.sqrt(weight)).to(wide), cross[..., CODES, :])
        explained = matmul((small[..., SIGNS, :] @ whiten.mT).to(wide), factor)
        lost = explained.neg_().add_(cross[..., SIGNS, :], alpha=1 / math.sqrt(weight))
        offset = offset.double()
        variance = (sums.energy / weight - energy(offset)).clamp_min(0)
        return Summary(
            sums.count, weight, self.shift + offset[..., 0, :], variance, factor, lost=lost
        )


def with_lost(sums: Sums, summary: Summary) -> Sums:
    """The sums, with a summary's lost rows added to their own."""
    if summary.lost is None:
        return sums
    cross = sums.cross.clone()
    cross[..., SIGNS, :].add_(summary.lost, alpha=math.sqrt(summary.weight))
    return replace(sums, cross=cross)


def _ridge(overlap: Tensor, dtype: torch.dtype) -> Tensor:
    """For each row: a share of its own energy, and the rounding that the other rows leave in it."""
    own = overlap.diagonal(dim1=-2, dim2=-1)
    rounding = (8 * torch.finfo(working_type(dtype)).eps) ** 2
    return (own * _RIDGE[dtype]).add_(own.sum(-1, keepdim=True), alpha=rounding).add_(1e-300)
