"""Pairing a layer's rows with a forward's targets: by sample, by position, or not at all."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from eigenstream.core.errors import InputError
from eigenstream.core.transfers import to_device
from eigenstream.worker.capture.pooling import pooled
from eigenstream.worker.capture.positions.call import Call
from eigenstream.worker.capture.positions.labels import GAP
from eigenstream.worker.capture.positions.locations import Location
from eigenstream.worker.capture.positions.scopes import is_pretrained
from eigenstream.worker.capture.targets import ForwardTargets

Faults = dict[str, Tensor]  # refusals, each with a flag on the device that says if it applies
_ASTRAY = "some of its rows could not be matched with the input, so their targets are unknown"
_CACHED = "the forward goes on from a cache, so pooling would miss the earlier positions"
_PACKED = "a row of the batch packs several documents, which pooling would mix; give each a row"
_TIED = "several of its rows are a sample's {}, as in a map or with heads; use pool='mean'"
_TIME_FIRST = (
    "; if the input begins with time, call the model through a module that takes the batch first "
    "and transposes it"
)
_UNPOOLED = (
    "it has several rows for each sample, and there is one target for each; pass pool='mean', "
    "'first' or 'last', or give a target for each position"
)


def by_position(call: Call, targets: ForwardTargets, location: Location, pool: str | None) -> bool:
    """Whether there is a target for each of the input's positions, and not for each sample."""
    shape, batch = location.shape, location.shape[0]
    by_sample = (batch,) in targets.shapes
    if (
        pool is None
        and shape[1:]
        and shape in targets.shapes
        and not (by_sample and shape[1:] == (1,))
    ):
        _check_positions(call, targets, location)
        return True
    others = (each.given.shape for each in call.sequences if each.grid.length > 1)
    if by_sample and (pool or not set(others) & set(targets.shapes)):
        _check_samples(call, location)
        return False
    wanted = f"one for each of its {batch} samples"
    wanted += f" or of its {shape} positions" if shape[1:] and pool is None else ""
    hint, inputs = "", location.lineage[-1].given.inputs[:1]
    if targets.shape[0] == batch and len(targets.shape) == 2 and targets.task == "classify":
        hint = "; several for each sample need task='multi-label' or 'regress'"
        hint += ", and one for each position needs pool=None" if pool else ""
    elif targets.shape[0] != batch and any(x.shape[1:2] == targets.shape[:1] for x, _ in inputs):
        hint = _TIME_FIRST
    raise InputError(
        f"targets of shape {targets.shape} do not fit the batch, which needs {wanted}{hint}"
    )


def paired(
    tensor: Tensor, flags: Tensor | None, location: Location, per_position: bool, pool: str | None
) -> tuple[Tensor, Tensor, Faults]:
    """Rows, and each one's entry among the targets, which is negative if it does not count."""
    device, batch = tensor.device, location.shape[0]
    index = location.places if per_position else location.samples
    assert index is not None
    keep = torch.ones((), dtype=torch.bool, device=device) if flags is None else flags
    shape = torch.broadcast_shapes(tensor.shape[:-1], keep.shape, index.shape)
    tensor, keep, index = tensor.expand(*shape, -1), keep.expand(shape), to_device(index, device)
    faults = {_ASTRAY: (keep & (index == GAP if per_position else index < 0)).any()}
    if pool:
        rows, counts = pooled(tensor, keep, location, pool)
        faults |= _pooling_faults(location, device)
        faults |= {} if pool == "mean" else {_TIED.format(pool): (counts > 1).any()}
        return rows, torch.arange(batch, device=device).where(counts > 0, -1), faults
    index = index.where(keep, -1).flatten()
    if not per_position:
        counts = index.new_zeros(batch + 1).index_add_(0, index + 1, torch.ones_like(index))
        faults[_UNPOOLED] = (counts[1:] > 1).any()
    return tensor.reshape(len(index), -1), index, faults


def _pooling_faults(location: Location, device: torch.device) -> Faults:
    """What keeps a row of the batch from being one whole sequence."""
    faults: Faults = {}
    for sequence in () if location.pooled else location.lineage:
        if not isinstance(earlier := sequence.given.cached, Tensor) and earlier:
            raise InputError(_CACHED)
        cached = (earlier > 0).any() if isinstance(earlier, Tensor) else None
        for fault, holds in ((_CACHED, cached), (_PACKED, sequence.packed)):
            if holds is not None:
                faults[fault] = to_device(holds, device) | faults.get(fault, False)
    return faults


def _check_positions(call: Call, targets: ForwardTargets, location: Location) -> None:
    if location.places is None:
        held = "a row for each sample" if location.pooled else "rows that span several positions"
        raise InputError(
            f"it has {held}, and targets of shape {targets.shape} are one for each position; "
            "if they are for each sample, say so with pool="
        )
    roles = {each.role for each in call.sequences if each.given.shape == location.shape}
    if targets.role is None and {"source", "target"} <= roles:
        raise InputError(
            "the targets have the shape of both the source and the target; say which they are "
            "for, with sequence='source' or 'target'"
        )
    if targets.role and location.role in {"source", "target"} - {targets.role}:
        raise InputError(f"it follows the {location.role}, and the targets the {targets.role}")
    if _square_axes(location) == (1, 0):
        raise InputError(
            "the input begins with time and has as many positions as samples, so the targets "
            "could lie either way round; pad it by one position"
        )


def _check_samples(call: Call, location: Location) -> None:
    root, model = location.lineage[-1], call.frames[0].scope.module
    if root.masked or root.takes_own_mask or is_pretrained(model) or not _square_axes(location):
        return
    timed = (m for m in model.modules() if isinstance(m, nn.RNNBase | nn.MultiheadAttention))
    if not all(module.batch_first for module in timed):
        raise InputError(
            "the model has time-first layers and the input's first two axes are as long as each "
            "other, so either could be the batch; give the model a padding mask"
        )


def _square_axes(location: Location) -> tuple[int, ...]:
    """The axes that were followed, in an input whose first two could be taken for each other."""
    for tensor, axes in location.lineage[-1].given.inputs[:1]:
        if tensor.ndim - tensor.is_floating_point() > 1 and tensor.shape[0] == tensor.shape[1] > 1:
            return axes
    return ()
