"""The worker's side of cross-entropy: a cached gradient that stands for all of its rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.heads.memory import Classes
from eigenstream.core.heads.result import Head, Label
from eigenstream.core.linalg.precision import precise, working_type
from eigenstream.core.linalg.products import matmul

CURVATURE = 0.5  # a bound on the softmax loss's, so no model promises more than its loss gives
LOGIT_SCALE = 8.0  # turns a least-squares fit of one-hot targets into a good first guess at logits


@dataclass(frozen=True)
class HeadGradient:
    """The mean gradient of a batch's cross-entropy. The last column is the intercept's."""

    labels: tuple[Label, ...]
    anchor: Tensor  # [weight | bias], where the gradient was taken
    matrix: Tensor
    count: int  # how many of the worker's rows the batch stands for
    loss: float


def batch_rows(width: int, share: float = 1.0) -> int:
    """Rows for one gradient, on a worker with this share of the stream.

    Whitened by the memory, a gradient's noise grows as width / rows, so one round of gradients
    needs about as many rows as there are features.
    """
    return max(32, math.ceil(share * max(width, 256)))


def rounds_for(count: int, width: int, passes: int | None = None) -> int:
    """Rounds of gradients for rows that can be read again. `passes` includes the memory's own."""
    one_pass = math.ceil(count / batch_rows(width))
    if passes is not None:
        return (passes - 1) * one_pass
    return max(40, one_pass, min(8 * one_pass, 700))


@precise()
def head_gradient(head: Head, features: Tensor, classes: Classes, count: int) -> HeadGradient:
    mean = head.mean.to(features.device, working_type(features.dtype))
    centred, exact_mean = features.to(mean) - mean, mean.to(head.weight)
    logits = matmul(centred, head.weight.to(mean).T) + (head.bias + head.weight @ exact_mean).to(
        mean
    )
    index = classes.among(head.labels).to(features.device)[:, None]
    logs = logits.log_softmax(1)
    errors = logs.exp().scatter_add_(1, index, mean.new_full(index.shape, -1)) / len(index)
    intercept = errors.sum(0).to(head.weight)
    slope = matmul(errors.T, centred).to(head.weight).addr_(intercept, exact_mean)
    return HeadGradient(
        labels=head.labels,
        anchor=head.affine(),
        matrix=torch.cat([slope, intercept[:, None]], 1),
        count=count,
        loss=-float(logs.gather(1, index).mean()),
    )


def representative(found: Tensor, shares: Tensor) -> bool:
    """Whether class counts could be a random draw from these shares, by a lenient χ² test.

    A gradient of a batch that is not, as in a stream sorted by class, would make the head forget.
    """
    expected = shares * found.sum()
    freedom = int((shares > 0).sum()) - 1
    statistic = float(((found - expected).square() / (expected + 1)).sum())
    return freedom > 0 and statistic <= freedom + 8 * math.sqrt(2 * freedom)
