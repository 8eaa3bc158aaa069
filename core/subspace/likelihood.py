"""Probabilistic PCA (Tipping and Bishop, 1999): a subspace's variances, and one for all else."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.result import Subspace


@dataclass(frozen=True)
class Gaussian:
    """Without `noise` it may be singular. It then lies on the components that carry variance."""

    subspace: Subspace
    noise: float

    @property
    def variances(self) -> Tensor:
        return self.subspace.explained_variance.clamp_min(self.noise)

    def covariance(self, device: torch.device) -> Tensor:
        return self._matrix(self.variances, self.noise, device)

    def precision(self, device: torch.device) -> Tensor:
        """The covariance's inverse or, if it has none, its pseudo-inverse."""
        return self._matrix(self._inverses, 1 / self.noise if self.noise else 0.0, device)

    def log_density(self, codes: Tensor, residuals: Tensor) -> Tensor:
        """From `Subspace.split`. It is −∞ for a row that lies off a singular model."""
        found, variances, squares = self.subspace, self.variances, codes.square()
        distances = squares @ self._inverses.to(codes)
        logs = float((2 * math.pi * variances[variances > 0]).log().sum())
        if self.noise:
            logs += (found.width - len(variances)) * math.log(2 * math.pi * self.noise)
            distances = distances + residuals / self.noise
        elif found.rank < found.width:
            epsilon, size = (
                torch.finfo(found.mean.dtype).eps,
                squares.sum(-1) + found.total_variance,
            )
            offset = float((4 * epsilon * found.mean.double()).square().sum())
            off = residuals + squares[..., found.rank :].sum(-1)
            distances = distances.masked_fill(off > epsilon ** (2 / 3) * size + offset, math.inf)
        return (distances + logs) / -2

    @property
    def _inverses(self) -> Tensor:
        return self.variances.reciprocal().nan_to_num(posinf=0)

    def _matrix(self, along: Tensor, elsewhere: float, device: torch.device) -> Tensor:
        basis = self.subspace.components.to(device, torch.float64)
        matrix = basis.T * (along - elsewhere).to(basis) @ basis
        matrix.diagonal().add_(elsewhere)
        return matrix.to(self.subspace.components.dtype)


def likeliest_rank(subspace: Subspace, count: float) -> int:
    """By Minka's (2000) Laplace approximation of each rank's evidence, from the whole spectrum."""
    values, width = subspace.explained_variance, subspace.width
    if count < width:
        raise InputError(f"'mle' needs as many rows as the width of {width:,}, not {count:,.0f}")
    if subspace.rank < width or width == 1:  # a model with no noise is infinitely likely
        return max(subspace.rank, 1)
    ranks = torch.arange(1, width).to(values)
    left, halves = width - ranks, (width - ranks + 1) / 2
    noise, logs = values.flip(0).cumsum(0).flip(0)[1:] / left, values[:-1].log().cumsum(0)
    angles = width * ranks - ranks * (ranks + 1) / 2
    prior = (halves.lgamma() - halves * math.log(math.pi) - math.log(2)).cumsum(0)
    likelihood = -count / 2 * (logs + left * noise.log())
    # The Hessian has a factor (λᵢ − λⱼ)(1/λ̂ⱼ − 1/λᵢ)·n for each kept i and each j > i, where λ̂ⱼ is
    # λⱼ if j is kept, and else the noise.
    gaps = (values[:, None] - values).log_().triu_(1)
    beyond = (1 / noise[:, None] - 1 / values[:-1]).log_().tril_().sum(1)
    hessian = (gaps.sum(1) + gaps.sum(0)).cumsum(0)[:-1] - (ranks - 1) * logs + left * beyond
    volume = (angles + ranks) * math.log(2 * math.pi / count) - hessian
    evidence = prior + likelihood + volume / 2
    return 1 + int(evidence.nan_to_num(-math.inf, posinf=-math.inf).argmax())  # ties have none
