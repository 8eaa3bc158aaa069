"""Weighted rows: their summary, plain rows that stand in for them, and how many they count as."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eigenstream.core.errors import NonFiniteRowError
from eigenstream.core.linalg.precision import all_finite, finite_rows
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.summary import Summary, energy
from eigenstream.core.transfers import to_device


def selected(rows: Tensor, kept: Tensor) -> Tensor:
    """The rows that a mask on the host marks. It copies only if it must, and never waits."""
    if kept.all():
        return rows
    return rows.index_select(0, to_device(kept.nonzero()[:, 0], rows.device))


def unusable(rows: Tensor, weights: Tensor) -> Tensor:
    """A mask, on the host, of the rows that have weight but are not finite."""
    if all_finite(rows):
        return torch.zeros_like(weights, dtype=torch.bool)
    return (weights > 0) & ~finite_rows(rows.flatten(1)).cpu()


def refuse_marked(non_finite: Tensor) -> None:
    if non_finite.any():
        raise NonFiniteRowError(int(non_finite.byte().argmax()))


def weighted_summary(rows: Tensor, weights: Tensor) -> Summary:
    """`Summary.of`, for rows with positive weights on the host."""
    shares = to_device(weights / (total := weights.sum()), rows.device)
    origin = rows[int(weights.argmax())].double()  # a light row may lie far from the mean
    shifted = (rows - origin).movedim(0, -2)
    offset = shares[None] @ shifted
    factor = shifted.sub_(offset).mul_(shares.sqrt()[:, None])
    return Summary(len(rows), float(total), origin + offset[..., 0, :], energy(factor), factor)


def evened(summary: Summary, weights: Tensor) -> Tensor:
    """As many unweighted rows, with the mean and the covariance of a `weighted_summary`.

    Its factor sums to zero under the roots of the weights' shares. A Householder reflection takes
    those roots to equal ones, and as it is orthogonal, it leaves the covariance alone.
    """
    root, factor = math.sqrt(len(weights)), summary.matrix
    normal = (weights / weights.sum()).sqrt() + 1 / root
    normal = to_device(normal / torch.linalg.vector_norm(normal), factor.device)
    rows = torch.add(summary.mean[..., None, :], factor, alpha=root)
    return rows.addcmul_(normal[:, None], normal[None] @ factor, value=-2 * root).movedim(-2, 0)


@dataclass(frozen=True)
class Weighing:
    """How much some rows weigh, and how many rows that stands for."""

    total: float = 0.0
    typical: float = 1.0  # the weights' own weighted mean, Σw²/Σw

    @classmethod
    def of(cls, count: int, weights: Tensor | None) -> Weighing:
        if weights is None:
            return cls(float(count))
        total = weights.sum()
        return cls(float(total), float(weights @ (weights / total))) if total else cls()

    def __add__(self, other: Weighing) -> Weighing:
        if not (total := self.total + other.total):
            return self
        return Weighing(total, sum(part.total / total * part.typical for part in (self, other)))

    @property
    def effective(self) -> float:
        """(Σw)²/Σw²: the number of equal rows whose mean would be as certain."""
        return self.total / self.typical

    @property
    def size(self) -> float:
        """The n of n/(n − 1): the larger of the weights' sum and their effective number.

        It is at least two, or one row with nearly all the weight would make that factor unbounded.
        """
        return max(self.total, self.effective, 2.0)

    def unbiased(self, centred: Subspace) -> Subspace:
        """A subspace whose variances were made unbiased for its count, with this size instead."""
        factor = (1 - 1 / max(centred.count, 2)) / (1 - 1 / self.size)
        variances, total = centred.explained_variance * factor, centred.total_variance * factor
        return replace(centred, explained_variance=variances, total_variance=total)
