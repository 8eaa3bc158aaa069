"""The worker's side of cross-entropy: a cached gradient that stands for all of its rows."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.heads.result import Head
from eigenstream.core.heads.targets import Classes, Label
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.linalg.products import matmul
from eigenstream.core.transfers import to_device

CURVATURE = 0.5  # Böhning's bound on the softmax loss's, so no model promises more than its loss
LOGIT_SCALE = 8.0  # turns a least-squares fit of one-hot targets into a good first guess at logits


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


def rounds_for(count: int, width: int, passes: int | None = None) -> int:
    """Rounds of gradients for rows that can be read again. `passes` includes the memory's own.

    By default that is eight passes, but at least the 40 rounds in which the steps converge, and no
    more than the 700 in which their average does, unless one pass takes more.
    """
    one_pass = math.ceil(count / batch_rows(width))
    if passes is not None:
        return (passes - 1) * one_pass
    return max(40, one_pass, min(8 * one_pass, 700))


def gradient_rounds(
    read: Callable[[], Iterable[tuple[Tensor, Classes]]],
    count: int,
    iterate: Callable[[], Head],
    seed: int = 0,
) -> Iterator[HeadGradient]:
    """Endless gradients of shuffled batches of a worker's `count` rows, at the latest iterate.

    `read` gives all those rows once, in pieces that are fair samples of them.
    """
    generator, first = torch.Generator().manual_seed(seed), iterate()
    size = batch_rows(first.weight.shape[1], count / max(first.count, count))
    while True:
        for features, classes in read():
            # A short last piece makes up no batch, unless it is all that there is.
            if len(features) >= min(size, count):
                order = torch.randperm(len(features), generator=generator, device="cpu")
                for rows in order.tensor_split(max(len(order) // size, 1))[::-1]:
                    batch = features.index_select(0, to_device(rows, features.device))
                    yield head_gradient(iterate(), batch, classes[rows], count)


@isolated()
def head_gradient(head: Head, features: Tensor, classes: Classes, count: int) -> HeadGradient:
    """The gradient is on the features' device, wherever the head is, and makes no wait for it."""
    device, anchor = features.device, head.affine()
    affine, mean = to_device(anchor, device), to_device(head.mean, device)
    weight, mean = affine[:, :-1], mean.to(working_type(features.dtype))
    centred, exact_mean = features.to(mean) - mean, mean.to(weight)
    at_mean = affine[:, -1] + weight @ exact_mean
    logits = matmul(centred, weight.to(mean).T) + at_mean.to(mean)
    index = to_device(classes.among(head.labels), device)[:, None]
    logs = logits.log_softmax(1)
    errors = logs.exp().scatter_add_(1, index, mean.new_full(index.shape, -1)) / len(index)
    intercept = errors.sum(0).to(weight)
    slope = matmul(errors.T, centred).to(weight).addr_(intercept, exact_mean)
    return HeadGradient(
        labels=head.labels,
        anchor=anchor,
        matrix=torch.cat([slope, intercept[:, None]], 1),
        count=count,
        loss=-logs.gather(1, index).mean().double(),
    )


def representative(found: Tensor, shares: Tensor) -> bool:
    """Whether class counts could be a random draw from these shares, by a lenient χ² test.

    A gradient of a batch that is not, as in a stream sorted by class, would make the head forget.
    A fair batch fails only if its statistic lies eight standard deviations above the mean.
    """
    expected = shares * found.sum()
    freedom = int((shares > 0).sum()) - 1
    statistic = float(((found - expected).square() / (expected + 1)).sum())
    return freedom > 0 and statistic <= freedom + 8 * math.sqrt(2 * freedom)
