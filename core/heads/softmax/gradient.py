"""Cross-entropy on a stream: a worker's cached gradient, which stands for all of its rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.softmax.trials import Examiner, Trial
from eigenstream.core.heads.targets import Classes, Label
from eigenstream.core.transfers import to_device

CURVATURE = 0.5  # Böhning's bound on the softmax loss's, so no model promises more than its loss
LOGIT_SCALE = 8.0  # turns least-squares scores into logits, where no rows say by how much


@dataclass(frozen=True)
class HeadGradient:
    """The mean gradient of a batch's cross-entropy. The last column is the intercept's."""

    labels: tuple[Label, ...]
    anchor: Tensor  # [weight | bias], where the gradient was taken
    matrix: Tensor
    count: int  # how many of the worker's rows the batch stands for
    loss: Tensor  # with no axes


def batch_rows(width: int, share: float = 1.0) -> int:
    """Rows for one gradient, on a worker with this share of the stream.

    Whitened by the memory, a gradient's noise grows as width / rows, so one round of gradients
    needs about as many rows as there are features.
    """
    return max(32, math.ceil(share * max(width, 256)))


def head_gradient(head: Head, batch: Batch, class_weights: Tensor, count: int) -> HeadGradient:
    """The gradient is on the rows' device, wherever the head is, and makes no wait for it."""
    at_mean = head.bias + head.weight @ head.mean
    heads = head.weight[None], at_mean[None], head.mean
    report = Examiner(lambda: [batch]).report(Trial(*heads, True, head.labels, class_weights))
    weights = torch.ones(len(batch.rows), device="cpu") if batch.weights is None else batch.weights
    if isinstance(batch.targets, Classes):
        weights = weights * class_weights[batch.targets.among(head.labels)]
    total = float(weights.sum(dtype=torch.float64)) or 1.0
    matrix = report.gradient[0] / total
    matrix[:, :-1].addr_(matrix[:, -1], to_device(head.mean, matrix.device))
    return HeadGradient(head.labels, head.affine(), matrix, count, report.losses[0] / total)


def representative(found: Tensor, shares: Tensor) -> bool:
    """Whether class counts could be a random draw from these shares, by a lenient χ² test.

    A gradient of a batch that is not, as in a stream sorted by class, would make the head forget.
    A fair batch fails only if its statistic lies eight standard deviations above the mean.
    """
    expected = shares * found.sum()
    freedom = int((shares > 0).sum()) - 1
    statistic = float(((found - expected).square() / (expected + 1)).sum())
    return freedom > 0 and statistic <= freedom + 8 * math.sqrt(2 * freedom)
