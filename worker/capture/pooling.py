"""One row for each sample, from those of its positions. Nothing here waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from eigenstream.core.linalg.precision import working_type
from eigenstream.core.transfers import to_device
from eigenstream.worker.capture.positions.locations import Location

POOLS = ("mean", "first", "last")


class Pooled(NamedTuple):
    rows: Tensor  # batch×d, and not a view of the activation
    counts: Tensor  # of the positions that went into each


def pooled(tensor: Tensor, keep: Tensor, location: Location, pool: str) -> Pooled:
    """`tensor` has its channels last, and `keep` has the shape of its other axes."""
    batch, device = location.shape[0], tensor.device
    samples = to_device(location.samples, device)
    samples = samples.where(samples >= 0, batch)  # one more, for the rows of no sample
    if pool == "mean":
        rows, counts = _sums(tensor, keep, samples, batch + 1)
        return Pooled(rows[:batch] / counts[:batch, None].clamp_min(1), counts[:batch])
    order = to_device(location.order, device)
    order = (order if pool == "last" else -order).expand(keep.shape).flatten()
    samples = samples.where(keep, batch).flatten()
    end = order.new_zeros(batch + 1).scatter_reduce_(0, samples, order, "amax", include_self=False)
    samples = samples.where(order == end[samples], batch)
    counts = torch.zeros_like(end).index_add_(0, samples, torch.ones_like(samples))
    places = torch.arange(len(samples), device=device)
    chosen = torch.zeros_like(end).scatter_reduce_(0, samples, places, "amax")[:batch]
    return Pooled(tensor.reshape(len(samples), -1)[chosen], counts[:batch])


def _sums(tensor: Tensor, keep: Tensor, samples: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Axes that lie within samples are summed plainly, which is quicker and rounds less."""
    dtype, width = working_type(tensor.dtype), tensor.shape[-1]
    rows, counts = tensor.where(keep[..., None], 0), keep.long()  # padding may hold NaN
    if within := [axis for axis, length in enumerate(samples.shape) if length == 1]:
        rows, counts = rows.sum(within, True, dtype=dtype), counts.sum(within, True)
    rows, index = rows.reshape(-1, width).to(dtype), samples.flatten()
    return (
        rows.new_zeros(size, width).index_add_(0, index, rows),
        counts.new_zeros(size).index_add_(0, index, counts.flatten()),
    )
