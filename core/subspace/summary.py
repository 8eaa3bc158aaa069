"""The summary of a set of rows, and how summaries pool.

Streams that get their rows together, such as a layer's heads, can be summarised together. Their
rows are then n×streams×d, and each tensor of the summary has a first axis for the streams.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.errors import LimitError
from eigenstream.core.linalg.products import gram
from eigenstream.core.subspace import lost
from eigenstream.core.transfers import numbers


@dataclass(frozen=True)
class Summary:
    """What stands in for `count` rows. Its tensors are never changed in place.

    `matrix` is the d×d covariance if `dense`, and otherwise a few rows F with FᵀF ⪯ the covariance.
    If that leaves anything out, the `lost` rows make up for it on average. All are per unit of
    weight, so they have the scale of the data, fit its type, and stay as they are when it fades.
    """

    count: int
    weight: float  # the count, less what has faded
    mean: Tensor  # float64
    variance: Tensor  # float64: the trace of the whole covariance
    matrix: Tensor
    dense: bool = False
    lost: Tensor | None = None
    lower_bounds: bool = False  # some of it is from a sketch that kept no lost rows

    @classmethod
    def empty(cls, width: int, device: torch.device | None = None) -> Summary:
        mean = torch.zeros(width, dtype=torch.float64, device=device)
        return cls(0, 0.0, mean, mean.new_zeros(()), mean.new_zeros(0, width))

    @classmethod
    def of(cls, rows: Tensor) -> Summary:
        """The lossless summary of a few rows: themselves, centred."""
        origin = rows[0].double()  # taking a row off makes constant columns exactly zero
        shifted = rows.to(torch.float64, copy=True).sub_(origin)
        offset = shifted.mean(0)
        factor = shifted.sub_(offset).div_(math.sqrt(len(rows))).movedim(0, -2)
        return cls(len(rows), float(len(rows)), origin + offset, energy(factor), factor)

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    @property
    def height(self) -> int:
        return self.matrix.shape[-2]

    def covariance(self) -> Tensor:
        return self.matrix if self.dense else gram(self.matrix.double().mT)

    def faded(self, factor: float) -> Summary:
        return replace(self, weight=self.weight * factor)

    def uncentred(self) -> Summary:
        """The same rows about the origin, so that the covariance is the second moment."""
        mean = self.mean[..., None, :]
        if self.dense:
            matrix = self.matrix.addcmul(mean.mT, mean)
        else:
            matrix = torch.cat([self.matrix.double(), mean], -2)
        variance = self.variance + energy(mean)
        return replace(self, mean=torch.zeros_like(self.mean), variance=variance, matrix=matrix)


def energy(rows: Tensor) -> Tensor:
    """The sum of a matrix's squares."""
    length: Tensor = torch.linalg.vector_norm(rows, dim=(-2, -1))  # which copies nothing
    return length.square()


def refuse_overflow(variance: Tensor, dtype: torch.dtype) -> None:
    """Refuse a variance that sums over 2⁶⁴ rows could take past float64's 1e308.

    Only rows of type float64 can have one, so the device is not asked about others.
    """
    if dtype == torch.float64 and not (variance < 1e280).all():
        raise LimitError("the rows spread over more than 1e140, so their variance would overflow")


def pool_means(parts: Sequence[Summary]) -> tuple[Summary, list[float], Tensor]:
    """The parts' pooled count, mean and variance; each one's share; and the offsets of their means.

    The offsets are rows scaled so that they add the spread between the parts to a covariance.
    """
    weight = math.fsum(part.weight for part in parts)
    shares = [part.weight / weight for part in parts]
    origin = parts[0].mean[..., None, :]
    offsets = torch.stack([part.mean for part in parts], -2) - origin
    share = numbers(shares, origin.device)
    drift = share[None] @ offsets
    offsets = (offsets - drift) * share.sqrt()[:, None]
    variance = torch.stack([part.variance for part in parts], -1) @ share + energy(offsets)
    count, mean = sum(part.count for part in parts), (origin + drift)[..., 0, :]
    centre = Summary(count, weight, mean, variance, offsets[..., :0, :])
    return replace(centre, lower_bounds=any(part.lower_bounds for part in parts)), shares, offsets


def pool(
    parts: Sequence[Summary], dtype: torch.dtype = torch.float64, *, tall: bool = False
) -> Summary:
    """The summary of all the parts' rows, losing nothing more.

    Factors are stacked, with one more row each for the offset of its mean. The result is dense
    if a part is, or if the stack would be taller than it is wide, unless it may be `tall`.
    """
    count = sum(part.count for part in parts)
    live = [part for part in parts if part.weight > 0]
    if len(live) <= 1:
        return replace((live or parts)[0], count=count)
    centre, shares, offsets = pool_means(live)
    weighted = list(zip(shares, live, strict=True))
    factors = [part.matrix.to(dtype) * math.sqrt(s) for s, part in weighted if not part.dense]
    matrix = torch.cat([*factors, offsets.to(dtype)], -2) if factors else offsets
    dense = len(factors) < len(live) or (matrix.shape[-2] > centre.width and not tall)
    if dense:
        matrix = gram(matrix.mT)
        for s, part in weighted:
            if part.dense:
                matrix.add_(part.matrix, alpha=s)
    whole = replace(centre, count=count, matrix=matrix, dense=dense)
    if lossy := [(s, part.lost.to(dtype)) for s, part in weighted if part.lost is not None]:
        own_shares, rows = zip(*lossy, strict=True)
        return replace(whole, lost=lost.pooled(torch.stack(rows), own_shares, count))
    return whole
