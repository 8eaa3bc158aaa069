"""Rules for operators that lay positions out anew, in a way that depends on shapes alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from eigenstream.core.transfers import to_device
from eigenstream.worker.capture.positions.labels import (
    GAP,
    OTHER,
    Grid,
    Label,
    Origin,
    Unlabelled,
    Untraceable,
    common_device,
    labels_of,
    merged,
)
from eigenstream.worker.capture.positions.rules.operation import Operation, rule

_NO_END = 1 << 62  # a slice with no end is given one beyond this


@rule("""
    t transpose permute select slice unsqueeze squeeze expand diagonal unfold split
    split_with_sizes unbind unsafe_split
""")
def _view(op: Operation) -> list[Origin]:
    def views(label: Label) -> list[Label]:
        found = op.operator(label.index.expand(op.shape).detach(), *op.args[1:], **op.kwargs)
        parts = [label.moved(index) for index in ([found] if isinstance(found, Tensor) else found)]
        bounded = op.named.get("start") or (op.named.get("end") or _NO_END) < _NO_END
        if parts[0].index.numel() == label.index.numel() and not (
            bounded and label.varies(op.named["dim"])
        ):
            return parts
        first_use = label.first_use if label.is_step else 0
        return [replace(part, displaced=True, first_use=first_use) for part in parts]

    return list(zip(*map(views, labels_of(op.origin(op.inputs[0]))), strict=True))


@rule("view _unsafe_view _reshape_alias view_as_complex view_as_real")
def _reshape(op: Operation) -> Origin:
    old, new = op.shape, op.outputs[0].shape
    if math.prod(old) != math.prod(new):  # the last axis is read as another type
        return op.each(lambda x: x.moved(x.index.reshape([*x.index.shape, 1][: op.ndim])))
    if not math.prod(old):
        return op.each(lambda label: label.moved(label.index.new_empty(new)))

    def move(label: Label) -> Label:
        spread, sizes, split = list[int](), list[int](), False
        for before, after in _regrouped(old, new):
            varies = any(map(label.varies, before))
            spread += before if varies else []
            sizes += [new[axis] if varies else 1 for axis in after]
            split |= varies and sum(new[axis] > 1 for axis in after) > 1
        label = label.moved(label.spread(old, spread).reshape(sizes))
        return label.tidied() if split else label

    return op.each(move)


@rule("as_strided")
def _restride(op: Operation) -> Origin:
    """Pooling uses it on axes of one entry, which moves nothing."""
    pooled = all(label.pooled for label in labels_of(op.origin(op.inputs[0])))
    return (
        op.origin(op.inputs[0]) if pooled and op.shape == op.outputs[0].shape else Unlabelled.UNSEEN
    )


def _regrouped(old: Sequence[int], new: Sequence[int]) -> list[tuple[range, range]]:
    """The runs of axes, before and after a reshape, that hold the same elements."""
    groups, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        first, before, after = (i, j), math.prod(old[i : i + 1]), math.prod(new[j : j + 1])
        i, j = i + 1, j + 1
        while before != after:
            if before < after:
                before, i = before * old[i], i + 1
            else:
                after, j = after * new[j], j + 1
        groups.append((range(first[0], min(i, len(old))), range(first[1], min(j, len(new)))))
    return groups


@rule("flip roll")
def _turn(op: Operation) -> Origin:
    if not op.named["dims"]:
        raise Untraceable

    def move(label: Label) -> Label:
        displaced = label.displaced or any(map(label.varies, op.named["dims"]))
        return label.moved(op.operator(label.index, *op.args[1:]), displaced=displaced)

    return op.each(move)


@rule("repeat")
def _repeat(op: Operation) -> Origin:
    def move(label: Label) -> Label:
        index = label.index[(None,) * (op.ndim - label.index.ndim)]
        times = [n if size > 1 else 1 for n, size in zip(op.args[1], index.shape, strict=True)]
        return label.moved(index.repeat(times))

    return op.each(move)


@rule("constant_pad_nd reflection_pad1d replication_pad1d")
def _pad(op: Operation) -> Origin:
    def move(label: Label) -> Label:
        amounts = [n * label.varies(-1 - at // 2) for at, n in enumerate(op.args[1])]
        gaps = label.gaps or max(amounts, default=0) > 0
        return label.moved(
            pad(label.index, amounts, value=GAP),
            gaps=gaps,
            displaced=label.displaced or any(amounts),
        )

    return op.each(move)


@rule("cat stack")
def _join(op: Operation) -> Origin:
    axis, stacked = op.named["dim"] % op.ndim, op.operator.overloadpacket.__name__ == "stack"
    grown = (lambda x: x.moved(x.index.unsqueeze(axis))) if stacked else (lambda x: x)
    parts = [
        (op.each(grown, tensor), 1 if stacked else tensor.shape[axis])
        for tensor in op.inputs
        if tensor.numel()
    ]
    labels = [label for origin, _ in parts for label in labels_of(origin)]
    channels = axis == op.ndim - 1 and not stacked and not any(x.varies(axis) for x in labels)
    if channels or len(parts) <= 1 or not labels:
        return merged([origin for origin, _ in parts], op.ndim)
    # Blocks of scores have two labels each, of which they share the one across the join.
    each = [labels_of(origin) for origin, _ in parts if labels_of(origin)]
    across = (
        [x for x in each[0] if not x.varies(axis)] if max(map(len, each), default=0) > 1 else []
    )
    shared = [x for x in across if all(any(map(x.equals, others)) for others in each)]
    rest = [(_without(origin, shared), size) for origin, size in parts]
    grids = dict.fromkeys(label.grid for origin, _ in rest for label in labels_of(origin))
    return (*shared, *(_joined(rest, axis, grid) for grid in grids))


def _without(origin: Origin, shared: Sequence[Label]) -> Origin:
    own = tuple(label for label in labels_of(origin) if not any(map(label.equals, shared)))
    if len({label.grid for label in own}) < len(own):
        raise Untraceable
    return (own or Unlabelled.FREE) if labels_of(origin) else origin


def _spans_batch(label: Label, axis: int) -> bool:
    return not label.varies(axis) and label.index.numel() >= label.grid.batch


def _joined(parts: Sequence[tuple[Origin, int]], axis: int, grid: Grid) -> Label:
    own = [next((x for x in labels_of(origin) if x.grid == grid), None) for origin, _ in parts]
    found = [label for label in own if label]
    if len({label.pooled for label in found}) > 1:
        raise Untraceable
    alone = found[0].of_samples and all(origin is not Unlabelled.FREE for origin, _ in parts)
    if alone and all(_spans_batch(x, axis) and x.equals(found[0]) for x in found):
        return found[0]  # what the model joins to each sample, such as a class token, belongs to it
    shapes = [[*x.index.shape[:axis], 1, *x.index.shape[axis + 1 :]] for x in found]
    shape, pieces, gaps = list(torch.broadcast_shapes(*shapes)), [], False
    device = common_device(label.index for label in found)
    for label, (origin, size) in zip(own, parts, strict=True):
        gap = not label and origin != Unlabelled.FREE and not labels_of(origin)
        index = label.index if label else torch.tensor(GAP if gap else OTHER, device="cpu")
        gaps, shape[axis] = gaps or gap or bool(label and label.gaps), size
        found[0].refuse_size(shape)
        pieces.append(to_device(index, device).expand(shape))
    flags = {flag: any(getattr(x, flag) for x in found) for flag in ("routed", "windowed")}
    joined = found[0].moved(torch.cat(pieces, axis), gaps=gaps, **flags).tidied()
    return replace(joined, displaced=joined.displaced or joined.varies(axis))
