"""Moving a model's own output layer, or a low-rank adapter on it, towards a learned head."""

import torch
from torch import Tensor

from eigenstream.core.heads.result import Head
from eigenstream.core.heads.ridge import Excitation
from eigenstream.core.linalg.gram_schmidt import correct


def corrected_layer(
    weight: Tensor, bias: Tensor, head: Head, excitation: Excitation, gain: float
) -> tuple[Tensor, Tensor]:
    """The correction, on a layer's float64 weight and bias. Unexcited directions stay."""
    moved = correct(weight, excitation.basis, excitation.basis @ head.weight.T, gain)
    at_mean = torch.lerp(bias + weight @ head.mean, head.bias + head.weight @ head.mean, gain)
    return moved, at_mean - moved @ head.mean


def best_adapter(
    weight: Tensor, bias: Tensor, head: Head, excitation: Excitation, rank: int, *, logits: bool
) -> tuple[Tensor, Tensor]:
    """The (up, down) that bring a frozen layer's outputs nearest the head's, over the memory.

    The layer's bias is frozen too, so the adapter has to make up for it through the features' mean.
    """
    rows = torch.cat([excitation.basis * excitation.spread[:, None], head.mean[None]])
    wanted = rows @ (head.weight - weight).T
    wanted[-1] += head.bias - bias
    if logits:  # a shift common to all classes changes nothing, so no rank is spent on it
        wanted -= wanted.mean(1, keepdim=True)
    change = torch.linalg.pinv(rows, rtol=1e-7) @ wanted
    up = torch.linalg.svd(rows @ change, full_matrices=False).Vh[:rank].T
    up = torch.nn.functional.pad(up, (0, rank - up.shape[1]))
    return up, (change @ up).T
