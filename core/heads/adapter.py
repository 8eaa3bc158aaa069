"""Moving a model's own output layer, or a low-rank adapter on it, towards a learned head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.heads.excitation import Excitation
from eigenstream.core.heads.result import Head
from eigenstream.core.linalg.decompose import orthonormal_rows
from eigenstream.core.linalg.gram_schmidt import correct


def corrected_layer(
    weight: Tensor, bias: Tensor, head: Head, excitation: Excitation, gain: float
) -> tuple[Tensor, Tensor]:
    """The correction, on a layer's float64 weight and bias. Unexcited directions stay."""
    moved = correct(weight, excitation.basis, excitation.basis @ head.weight.T, gain)
    at_mean = torch.lerp(bias + weight @ head.mean, head.bias + head.weight @ head.mean, gain)
    return moved, at_mean - moved @ head.mean


@dataclass(frozen=True)
class Adapter:
    """A change of up·down to a layer's weight. The columns of `up` are orthonormal, or zero."""

    up: Tensor
    down: Tensor
    inverse: Tensor  # of the rows that stand for the memory, kept for the next head


def best_adapter(
    weight: Tensor,
    bias: Tensor,
    head: Head,
    excitation: Excitation,
    rank: int,
    *,
    logits: bool,
    earlier: Adapter | None = None,
) -> Adapter:
    """The adapter that brings a frozen layer's outputs nearest the head's, over the memory.

    The layer's bias is frozen too, so the adapter has to make up for it through the features' mean.
    From an `earlier` adapter on the same memory, a step of subspace iteration follows the head. It
    stands in for two SVDs, each of which waits for the device.
    """
    rows = torch.cat([excitation.basis * excitation.spread[:, None], head.mean[None]])
    wanted = rows @ (head.weight - weight).T
    wanted[-1] += head.bias - bias
    if logits:  # a shift common to all classes changes nothing, so no rank is spent on it
        wanted -= wanted.mean(1, keepdim=True)
    inverse = earlier.inverse if earlier else torch.linalg.pinv(rows, rtol=1e-7)
    change = inverse @ wanted
    outputs = rows @ change
    if earlier:
        up = orthonormal_rows((outputs @ earlier.up[:, : min(outputs.shape)]).T @ outputs).T
    else:
        up = torch.linalg.svd(outputs, full_matrices=False).Vh[:rank].T
    up = torch.nn.functional.pad(up, (0, rank - up.shape[1]))
    return Adapter(up, (change @ up).T, inverse)
