"""From pooled memories to the orthonormal system that the correction solves."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.heads.cross_entropy import CURVATURE, LOGIT_SCALE
from eigenstream.core.heads.memory import exciting, unit_samples
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.linalg.decompose import descending_eigh
from eigenstream.core.linalg.gram_schmidt import EPSILON, orthogonalise
from eigenstream.core.linalg.products import gram
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.transfers import to_device, to_host


@dataclass(frozen=True)
class Excitation:
    """The directions that the features have excited, and their spread along each."""

    basis: Tensor
    spread: Tensor


@dataclass(frozen=True)
class System:
    """basis·weightᵀ = targets, and a head whose output at `mean` is `target_mean`."""

    excitation: Excitation
    targets: Tensor
    mean: Tensor
    target_mean: Tensor
    weakest: float  # the least spread in any excited direction
    ridge: float = 0.0
    # Turns any features × targets covariance into `targets`. Only cross-entropy needs it.
    operator: Tensor | None = None


def condensed_system(pooled: Summary, settings: HeadSettings) -> System:
    """The system whose solution is the ridge regression of all the pooled rows.

    MGS gets d rows that stand for every sample and the ridge: given the stacked slots themselves,
    it would pick d of their rows and interpolate them. The rank is taken before the ridge.
    """
    width = settings.width
    pooled = pooled if settings.intercept else pooled.uncentred()
    values, vectors, cross, total = _moments(pooled, width)
    along = vectors @ cross
    variances, covariances, total = to_host((values, along.square().sum(1), total))
    rank = int((variances > EPSILON**2 * variances[0].clamp_min(0)).sum())
    values, vectors, variances = values[:rank], vectors[:rank], variances[:rank]
    ridge, softmax = settings.ridge, settings.loss == "cross-entropy"
    if ridge is None:
        free, explained = pooled.weight - settings.intercept, covariances[:rank] / variances
        ridge = _cross_validate(variances, explained, float(total), free, pooled.weight)
        ridge *= pooled.weight
        ridge /= LOGIT_SCALE if softmax else 1  # the same shrinkage, on the scale of logits
    lengths = (values + ridge / pooled.weight / (CURVATURE if softmax else 1)).sqrt()[:, None]
    carried = (vectors if softmax else along[:rank]) / lengths
    done = orthogonalise(vectors * lengths, carried, EPSILON / 2)  # so low that it drops no row
    excitation = Excitation(done.basis, values[to_device(done.picked, values.device)].sqrt())
    weakest = math.sqrt(variances[-1]) if rank else 0.0
    figures = pooled.mean[:width], pooled.mean[width:], weakest, ridge
    if softmax:
        return System(excitation, done.targets @ cross, *figures, done.targets)
    return System(excitation, done.targets, *figures)


def _moments(pooled: Summary, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The principal variances and directions, the covariance with the targets, and their variance.

    A few rows of wide features need only their own small eigensolve. A direction with no variance
    may then be NaN.
    """
    if pooled.dense:
        features, cross = pooled.matrix[:width, :width], pooled.matrix[:width, width:]
        values, vectors = descending_eigh(features)
        total = pooled.matrix[width:, width:].trace()
    else:
        features, targets = pooled.matrix.double().tensor_split([width], 1)
        values, mixing = descending_eigh(gram(features))
        vectors = (mixing * values[:, None].rsqrt()) @ features
        cross, total = features.T @ targets, targets.square().sum()
    return values, vectors, cross, total


def _cross_validate(
    values: Tensor, explained: Tensor, total: float, free: float, rows: float
) -> float:
    """The ridge, per row, with the least generalised cross-validation error.

    The score is that of Golub, Heath and Wahba (1979). It is taken at eight ridges a decade, from
    float64's rounding of the largest variance to a hundred times that variance. `explained` is the
    part of the targets' `total` variance that each direction accounts for.
    """
    if not len(values):
        return 0.0
    ridges = values[0] * torch.logspace(-14, 2, 129).to(values)[:, None]
    kept = values / (values + ridges)
    unexplained = max(total - float(explained.sum()), 0.0)
    error = unexplained + (explained * (1 - kept).square()).sum(1)
    # With under one degree of freedom left, the score is 0/0 and says nothing.
    left = free - kept.sum(1)
    score = torch.where(left >= min(1.0, free / 2), error / (left / rows).square(), torch.inf)
    return float(ridges[score.nan_to_num(nan=torch.inf).argmin()])


def selected_system(samples: Tensor, settings: HeadSettings) -> System:
    """The system that the selected samples satisfy exactly."""
    width = settings.width
    if settings.intercept:
        # Choose the samples with the intercept's column, then fit their differences.
        samples = samples[to_device(exciting(samples, settings), samples.device)]
        centre = samples.mean(0)
        rows, targets = (samples - centre).split([width, len(centre) - width], 1)
    else:
        centre = samples.new_zeros(samples.shape[1])
        rows, targets = unit_samples(samples, settings)
    done = orthogonalise(rows, targets)
    centred = samples[:, :width] - centre[:width]
    spread = torch.linalg.svdvals(centred)[: len(done.basis)] / max(len(samples), 1) ** 0.5
    means, weakest = (centre[:width], centre[width:]), float(spread[-1]) if len(spread) else 0.0
    return System(Excitation(done.basis, spread), done.targets, *means, weakest)
