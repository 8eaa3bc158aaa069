"""Telling models apart by a few values of each weight, whatever type they are held in."""

import torch
from torch import Tensor

SAMPLES = 16  # of each weight


def sampled(weight: Tensor) -> Tensor:
    """Values from all over a weight, in float32. Those of a small one are padded with zeros."""
    values = weight.detach().reshape(-1)
    values = values[:: (len(values) // SAMPLES - 1) | 1 if len(values) > SAMPLES else 1][:SAMPLES]
    return torch.nn.functional.pad(values.float(), (0, SAMPLES - len(values)))


def same_weights(own: Tensor, theirs: Tensor) -> bool:
    """Whether each row of samples is the other's, or else the other's rounded to a narrower type.

    Rows of one half-precision type must be equal, since a fine-tune may move only their last bit.
    """
    ours, others = _rounding(own), _rounding(theirs)
    relative = torch.where(ours == others, 0, ours + others) + 2.0**-21
    absolute = torch.where(ours == others, 0, 2.0**-24)  # float16's least step
    allowed = relative * torch.maximum(own.abs(), theirs.abs()) + absolute
    return bool((((own - theirs).abs() <= allowed) | ~(own.isfinite() & theirs.isfinite())).all())


def _rounding(samples: Tensor) -> Tensor:
    """For each row, the relative rounding of the narrowest type that holds it exactly."""
    found = torch.zeros(len(samples), 1, device=samples.device)
    for dtype in (torch.float16, torch.bfloat16):
        exact = (samples.to(dtype).float() == samples).all(1, keepdim=True)
        found = torch.where(exact, torch.finfo(dtype).eps / 2, found)
    return found
