"""The summary of a set of rows, and how summaries pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.errors import LimitError
from eigenstream.core.linalg.decompose import descending_eigh
from eigenstream.core.linalg.products import gram, matmul


@dataclass(frozen=True)
class Summary:
    """What stands in for `count` rows. Its tensors are never changed in place.

    `matrix` is the d×d covariance if `dense`, and otherwise a few rows F with FᵀF ⪯ the
    covariance. Both are per unit of weight, so F has the scale of the data, fits the data's own
    type, and stays as it is when the summary fades.
    """

    count: int
    weight: float  # the count, less what has faded
    mean: Tensor  # float64
    variance: float  # the trace of the whole covariance
    matrix: Tensor
    dense: bool = False

    @classmethod
    def empty(cls, width: int, device: torch.device | None = None) -> Summary:
        mean = torch.zeros(width, dtype=torch.float64, device=device)
        return cls(0, 0.0, mean, 0.0, mean.new_zeros(0, width))

    @classmethod
    def of(cls, rows: Tensor, dtype: torch.dtype = torch.float64) -> Summary:
        """The lossless summary of a few rows: themselves, centred."""
        origin = rows[0].to(dtype)  # taking a row off makes constant columns exactly zero
        shifted = rows - origin if rows.dtype == dtype else rows.to(dtype).sub_(origin)
        offset = shifted.mean(0)
        factor = shifted.sub_(offset).div_(math.sqrt(len(rows)))
        variance = float(torch.linalg.vector_norm(factor, dim=1).double().square().sum())
        return cls(len(rows), float(len(rows)), origin.double() + offset, variance, factor)

    @property
    def width(self) -> int:
        return len(self.mean)

    def covariance(self) -> Tensor:
        return self.matrix if self.dense else gram(self.matrix.double().T)

    def faded(self, factor: float) -> Summary:
        return replace(self, weight=self.weight * factor)

    def checked(self) -> Summary:
        """Refuse a variance that sums over 2⁶⁴ rows could take past float64's 1e308."""
        if not self.variance < 1e280:
            raise LimitError(
                "the rows spread over more than 1e140, so their variance would overflow"
            )
        return self

    def uncentred(self) -> Summary:
        """The same rows about the origin, so that the covariance is the second moment."""
        if self.dense:
            matrix = self.matrix.addr(self.mean, self.mean)
        else:
            matrix = torch.cat([self.matrix.double(), self.mean[None]])
        variance = self.variance + float(self.mean.square().sum())
        return replace(self, mean=torch.zeros_like(self.mean), variance=variance, matrix=matrix)


def pool_means(parts: Sequence[Summary]) -> tuple[Summary, list[float], Tensor]:
    """The parts' pooled count, mean and variance; each one's share; and the offsets of their means.

    The offsets are rows scaled so that they add the spread between the parts to a covariance.
    """
    weight = math.fsum(part.weight for part in parts)
    shares = [part.weight / weight for part in parts]
    origin = parts[0].mean
    offsets = torch.stack([part.mean for part in parts]) - origin
    share = origin.new_tensor(shares)
    drift = share @ offsets
    offsets = (offsets - drift) * share.sqrt()[:, None]
    variance = float(offsets.square().sum())
    variance += sum(s * part.variance for s, part in zip(shares, parts, strict=True))
    count = sum(part.count for part in parts)
    return Summary(count, weight, origin + drift, variance, offsets[:0]), shares, offsets


def pool(parts: Sequence[Summary], dtype: torch.dtype = torch.float64) -> Summary:
    """The summary of all the parts' rows, losing nothing more.

    Factors are stacked, with one more row each for the offset of its mean. The result is dense
    if a part is, or if the stack would be taller than it is wide.
    """
    count = sum(part.count for part in parts)
    live = [part for part in parts if part.weight > 0]
    if len(live) <= 1:
        return replace((live or parts)[0], count=count)
    centre, shares, offsets = pool_means(live)
    weighted = list(zip(shares, live, strict=True))
    factors = [part.matrix.to(dtype) * math.sqrt(s) for s, part in weighted if not part.dense]
    matrix = torch.cat([*factors, offsets.to(dtype)])
    dense = len(factors) < len(live) or len(matrix) > centre.width
    if dense:
        matrix = gram(matrix.T)
        for s, part in weighted:
            if part.dense:
                matrix.add_(part.matrix, alpha=s)
    return replace(centre, count=count, matrix=matrix, dense=dense)


def leading(summary: Summary, size: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """The best `size` rows to stand in for a summary: orthogonal, largest first."""
    if summary.dense:
        values, vectors = descending_eigh(summary.matrix.double(), size)
        return values[:, None].clamp_min(0).sqrt() * vectors
    rows = summary.matrix.to(dtype)
    return matmul(descending_eigh(gram(rows), size)[1], rows)


def merge(
    parts: Sequence[Summary], size: int, dtype: torch.dtype, products: torch.dtype = torch.float64
) -> Summary:
    """Pool the parts and keep the leading `size` rows, as `dtype`."""
    pooled = pool(parts, products)
    return replace(pooled, matrix=leading(pooled, size, products).to(dtype), dense=False)


def pool_within(parts: Sequence[Summary], height: int) -> Summary:
    """Pool any number of factors without stacking much more than `height` rows at once.

    Neighbours are merged in a tree that keeps half that height, so the time is linear in the
    number of parts, and whatever is dropped lies far below the rows that any one part holds.
    """
    tall = sum(len(part.matrix) + 1 for part in parts) > height
    if not tall or len(parts) <= 2 or parts[0].width <= height or any(p.dense for p in parts):
        return pool(parts)
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return pool([merge([pool_within(h, height)], height // 2, torch.float64) for h in halves])
