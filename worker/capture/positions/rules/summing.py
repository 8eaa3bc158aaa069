"""Rules for operators that sum over an axis, which may be one of positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from eigenstream.worker.capture.positions.labels import (
    GAP,
    Label,
    Origin,
    Unlabelled,
    Untraceable,
    labels_of,
    merged,
)
from eigenstream.worker.capture.positions.rules.operation import Operation, rule


@rule("""
    sum nansum mean prod var std var_mean std_mean amax amin max min argmax argmin any all
    logsumexp linalg_vector_norm norm median
""")
def _reduce(op: Operation) -> Origin:
    axes = op.named.get("dim")
    axes = [axes] if isinstance(axes, int) else axes or range(len(op.shape))
    origin = _reduced(op.origin(op.inputs[0]), axes)
    if op.ndim == len(op.shape) or not isinstance(origin, tuple):
        return origin
    return tuple(label.moved(label.index.squeeze(tuple(axes))) for label in origin)


def _reduced(origin: Origin, axes: Sequence[int]) -> Origin:
    def reduce(label: Label) -> Origin:
        if not (along := [axis for axis in axes if label.varies(axis)]):
            return (label,)
        if not label.index.numel():
            return Unlabelled.CONSTANT
        last = label.index.amax(along, keepdim=True)
        first = label.index.where(label.index >= 0, last).amin(along, keepdim=True)
        if not last.is_cpu:  # as over the experts that one token went to
            return (label.moved(last.where(first == last, GAP), gaps=True),)
        if first.equal(last):
            return (label.moved(last),)
        if (first // label.grid.length).equal(last // label.grid.length):
            return (label.moved(last, pooled=True, windowed=False),)
        return Unlabelled.LOST

    labels = labels_of(origin)
    return merged(map(reduce, labels), labels[0].index.ndim) if labels else origin


@rule("mm bmm matmul addmm baddbmm _int_mm _scaled_mm")
def _product(op: Operation) -> Origin:
    added = "beta" in op.named
    left, right = op.inputs[added : added + 2]
    if min(left.ndim, right.ndim) < 2:
        return Unlabelled.UNSEEN
    factors = _reduced(op.origin(left), [-1]), _reduced(op.origin(right), [-2])
    return merged([*factors, *map(op.origin, op.inputs[:added])], op.ndim)


@rule("linear")
def _linear(op: Operation) -> Origin:
    """In inference mode it comes whole, and quantised weights need it so."""
    if labels_of(op.origin(op.inputs[1])) or op.inputs[1].ndim != 2:
        return Unlabelled.UNSEEN
    return _reduced(op.origin(op.inputs[0]), [-1])


def attention(op: Operation) -> list[Origin]:
    queries, _, values = map(op.origin, op.inputs[:3])
    return [_reduced(values, [-2]) if queries == Unlabelled.CONSTANT else queries]


@rule("convolution avg_pool2d max_pool2d_with_indices")
def _slide(op: Operation) -> Origin:
    """An output stands for the last input that a sample must have, on its own, to give it."""
    named, convolves = op.named, "weight" in op.named
    kernel = named["weight"].shape[2:] if convolves else named["kernel_size"]
    count = op.ndim - 2 if convolves else 2

    def each(values: Any) -> list[int]:
        given = [values] if isinstance(values, int) else list(values)
        return given * count if len(given) == 1 else given

    settings = kernel, named["stride"] or kernel, named["padding"], named.get("dilation", 1)
    windows = list(enumerate(zip(*map(each, settings), strict=True), -count))

    def move(label: Label) -> Label:
        for axis, (size, stride, padding, dilation) in windows:
            if not label.varies(axis):
                continue
            if named.get("transposed") or named.get("ceil_mode"):
                raise Untraceable
            first, length = max(dilation * (size - 1) - 2 * padding, 0), op.shape[axis]
            ends = first + stride * torch.arange(op.outputs[0].shape[axis], device="cpu")
            index = label.index.movedim(axis, -1)
            index = pad(index, (0, 1), value=GAP)[..., ends.clamp_max(length)].movedim(-1, axis)
            # Where the model pads by itself, the windows that are gone were its own padding.
            windowed = label.windowed or stride > 1 or (first > 0 and not label.gaps)
            gaps = label.gaps or int(ends[-1]) >= length
            label = label.moved(index, gaps=gaps, windowed=windowed)
        return label

    origin = op.each(move)
    return _reduced(origin, [1]) if convolves else origin
