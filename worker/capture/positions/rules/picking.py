"""Rules for operators that pick or place positions by the data, as a router does."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from eigenstream.core.transfers import to_device
from eigenstream.worker.capture.positions.labels import (
    GAP,
    Label,
    Origin,
    Unlabelled,
    common_device,
    labels_of,
    merged,
    unbroadcast,
)
from eigenstream.worker.capture.positions.rules.operation import Operation, rule
from eigenstream.worker.capture.positions.rules.staying import elementwise


@rule("embedding")
def _look_up(op: Operation) -> Origin:
    table, keys = op.inputs[:2]
    rest = (..., *[None] * (table.ndim - 1))
    if labels_of(op.origin(table)):
        return op.each(lambda label: _indexed(label, table.shape, [keys]))
    return op.each(lambda label: label.moved(label.index[rest]), keys)


@rule("index")
def _index(op: Operation) -> Origin:
    keys = op.args[1]
    if labels_of(op.origin(op.inputs[0])):
        return op.each(lambda label: _indexed(label, op.shape, keys))
    if len(keys) > 1 or keys[0].dtype == torch.bool or not _is_table(op, keys[0]):
        return _unlabelled(op)
    return _look_up(op)


def _is_table(op: Operation, keys: Tensor) -> bool:
    """Whether the first input, which has no labels, gives a row for each of the keys' positions."""
    in_order = not any(label.routed or label.pooled for label in labels_of(op.origin(keys)))
    origin = op.origin(op.inputs[0])
    return origin is Unlabelled.CONSTANT or (origin is Unlabelled.UNSEEN and in_order)


def _unlabelled(op: Operation) -> Origin:
    """Of rows that were picked from a tensor with no labels."""
    return Unlabelled.FREE if op.origin(op.inputs[0]) is Unlabelled.FREE else Unlabelled.LOST


def _indexed(label: Label, shape: Sequence[int], keys: Sequence[Tensor | None]) -> Label:
    axes = _keyed_axes(keys)
    if any(map(label.varies, axes)):
        device = common_device(keys)
        index = to_device(label.spread(shape, axes), device)
        return label.moved(torch.ops.aten.index(index, keys), routed=True).tidied()
    firsts = [key if key is None else _first(key) for key in keys]
    return label.moved(torch.ops.aten.index(label.index, firsts))


def _keyed_axes(keys: Sequence[Tensor | None]) -> list[int]:
    """A mask among the keys takes as many axes as it has."""
    spans = [key.ndim if key is not None and key.dtype == torch.bool else 1 for key in keys]
    taken = [key is not None for key, span in zip(keys, spans, strict=True) for _ in range(span)]
    return [axis for axis, keyed in enumerate(taken) if keyed]


def _first(key: Tensor) -> Tensor:
    """A key of its kind that picks one element."""
    return torch.full([1] * key.ndim, key.dtype == torch.bool, dtype=key.dtype, device="cpu")


@rule("index_select")
def _index_select(op: Operation) -> Origin:
    axis, keys = op.args[1] % op.ndim, op.args[2].view(-1)
    if labels_of(op.origin(op.inputs[0])):
        return op.each(lambda label: _indexed(label, op.shape, [*[None] * axis, keys]))
    if not _is_table(op, op.args[2]):
        return _unlabelled(op)
    shape = [-1 if each == axis else 1 for each in range(op.ndim)]
    return op.each(lambda label: label.moved(label.index.reshape(shape)), op.args[2])


@rule("gather")
def _gather(op: Operation) -> Origin:
    if not labels_of(op.origin(op.inputs[0])):
        return op.origin(op.args[2]) if _is_table(op, op.args[2]) else _unlabelled(op)
    return op.each(lambda label: _gathered(label, op.args[1], op.args[2]))


@rule("sort topk")
def _sort(op: Operation) -> Origin:
    return op.each(lambda label: _gathered(label, op.named["dim"], op.outputs[1]))


def _gathered(label: Label, axis: int, keys: Tensor) -> Label:
    if not label.varies(axis):
        return label
    label.refuse_size((keys := unbroadcast(keys)).shape)
    index = to_device(label.index, keys.device).take_along_dim(keys, axis)
    return label.moved(index, routed=True).tidied()


@rule("_pack_padded_sequence")
def _pack(op: Operation) -> list[Origin]:
    def move(label: Label) -> Label:
        index = op.operator(label.spread(op.shape, (0, 1)), *op.args[1:])[0]
        return label.moved(index, routed=True)

    return [op.each(move)]


@rule("index_put _index_put_impl index_add index_copy")
def _put(op: Operation) -> Origin:
    target, values = op.inputs[0], op.inputs[-1]
    keys = [*[None] * (op.args[1] % op.ndim), op.args[2]] if "dim" in op.named else op.args[1]
    axes = _keyed_axes(keys)
    after = target.ndim - 1 - axes[-1]  # so many axes end both the target and the values

    def put(label: Label) -> Label:
        index = label.index[(None,) * (after - label.index.ndim)]
        tail = index.shape[index.ndim - after :]
        held = next((x for x in labels_of(op.origin(target)) if x.grid == label.grid), None)
        shape = [*target.shape[: axes[-1] + 1], *tail]
        label.refuse_size(shape)
        device = common_device(keys)
        start = held.index if held else torch.tensor(GAP, device="cpu")
        whole = to_device(start, device).expand(shape).contiguous()
        whole = torch.ops.aten.index_put(whole, keys, to_device(index, device))
        return label.moved(whole, routed=True, gaps=label.gaps or not held or held.gaps).tidied()

    if isinstance(source := op.origin(values), tuple):
        return op.each(put, values)
    if source > Unlabelled.FREE:
        return Unlabelled.LOST
    return merged([op.origin(target), source], op.ndim)


@rule("scatter scatter_add scatter_reduce")
def _scatter(op: Operation) -> Origin:
    axis, keys = op.args[1] % op.ndim, unbroadcast(op.args[2])
    if not any(x.varies(axis) for tensor in op.inputs[1:] for x in labels_of(op.origin(tensor))):
        return elementwise(op)
    if len(op.inputs) < 3:
        return op.origin(op.inputs[0])

    def put(label: Label) -> Label:
        places, index = torch.broadcast_tensors(keys, to_device(label.index, keys.device))
        shape = [op.shape[each] if each == axis else n for each, n in enumerate(places.shape)]
        label.refuse_size(shape)
        whole = index.new_full(shape, GAP).scatter(axis, places, index)
        return label.moved(whole, routed=True, gaps=True).tidied()

    return labels_of(op.each(put, op.inputs[2])) or Unlabelled.LOST


def overwritten(whole: Tensor, held: Origin, part: Tensor, new: Origin) -> Origin:
    """A tensor's origin after a write to a view of it, as when a loop fills a buffer."""
    if isinstance(held, Unlabelled) and isinstance(new, Unlabelled):
        return max(held, new)
    width, offset = whole.shape[-1], part.storage_offset() - whole.storage_offset()
    strides = [0 if n == 1 else stride for n, stride in zip(part.shape, part.stride(), strict=True)]
    whole_rows = part.shape[-1:] == (width,) and strides[-1] == 1 and whole.is_contiguous()
    if not whole_rows or any(n % width for n in (offset, *strides[:-1])) or not labels_of(new):
        return Unlabelled.LOST
    label, *_ = labels = (*labels_of(new), *labels_of(held))
    if len(labels_of(new)) > 1 or len(labels_of(held)) > 1 or label.pooled:
        return Unlabelled.LOST
    if any(each.grid != label.grid or each.varies(-1) for each in labels):
        return Unlabelled.LOST
    start = labels[1].index if len(labels) > 1 else torch.tensor(GAP, device="cpu")
    start = to_device(start, device := common_device([each.index for each in labels]))
    index = start.expand(*whole.shape[:-1], 1).clone(memory_format=torch.contiguous_format)
    rows = index.as_strided(part.shape[:-1], [n // width for n in strides[:-1]], offset // width)
    rows.copy_(to_device(label.index[..., 0], device))
    routed = any(each.routed for each in labels)
    return (label.moved(index, gaps=True, displaced=True, routed=routed),)
