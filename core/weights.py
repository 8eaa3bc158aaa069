"""Sample weights: how much each row counts."""

import torch
from torch import Tensor

from eigenstream.core.errors import InputError

_MOST = 1e30  # so that sums over 2⁶⁴ rows stay far from overflow


def checked_weights(weights: Tensor, count: int) -> Tensor:
    """One for each of `count` rows, as a `Batch` takes them: in float64, and on the CPU."""
    if weights.shape != (count,):
        raise InputError(
            f"there are {count:,} rows but sample weights of shape {(*weights.shape,)}"
        )
    weights = weights.detach().to("cpu", torch.float64)
    if not (usable := (weights >= 0) & (weights <= _MOST)).all():
        row = int(usable.byte().argmin())
        fault = "negative" if weights[row] < 0 else f"NaN, or above {_MOST:g}"
        raise InputError(f"the sample weight of row {row} is {fault}: {float(weights[row]):g}")
    return weights


def refuse_weightless(weights: Tensor | None) -> None:
    """For all the rows of a fit. One batch of a stream may well have no weight."""
    if weights is not None and not weights.any():
        raise InputError("every sample weight is zero")
