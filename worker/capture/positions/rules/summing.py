"""Rules for operators that sum over an axis, which may be one of positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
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
        if label.as_keys:
            return Unlabelled.FREE
        if not label.index.numel():
            return Unlabelled.CONSTANT
        last = label.index.amax(along, keepdim=True)
        first = label.index.where(label.index >= 0, last).amin(along, keepdim=True)
        if not last.is_cpu:  # as over the experts that one token went to
            return (label.moved(last.where(first == last, GAP), gaps=True),)
        if first.equal(last):
            return (label.moved(last),)
        if not (samples := last // label.grid.length).equal(first // label.grid.length):
            return Unlabelled.LOST
        if label.pooled or len(last.unique()) == len(samples.unique()):
            return (label.moved(last, pooled=True, windowed=False),)
        return tuple(label.moved(end, displaced=True, summed=True) for end in (last, first))

    labels = labels_of(origin)
    return merged(map(reduce, labels), labels[0].index.ndim) if labels else origin


@rule("mm bmm matmul addmm baddbmm _int_mm _scaled_mm")
def _product(op: Operation) -> Origin:
    added = "beta" in op.named
    left, right = op.inputs[added : added + 2]
    if min(left.ndim, right.ndim) < 2:
        return Unlabelled.UNSEEN
    rows, columns = _reduced(op.origin(left), [-1]), _reduced(op.origin(right), [-2])
    if rows is Unlabelled.FREE and isinstance(columns, tuple):
        columns = tuple(replace(label, as_keys=label.varies(-1)) for label in columns)
    return merged([rows, columns, *map(op.origin, op.inputs[:added])], op.ndim)


@rule("linear")
def _linear(op: Operation) -> Origin:
    """In inference mode it comes whole, and quantised weights need it so."""
    if labels_of(op.origin(op.inputs[1])) or op.inputs[1].ndim != 2:
        return Unlabelled.UNSEEN
    return _reduced(op.origin(op.inputs[0]), [-1])


def attention(op: Operation) -> list[Origin]:
    queries, _, values = map(op.origin, op.inputs[:3])
    return [_reduced(values, [-2]) if queries == Unlabelled.CONSTANT else queries]


@rule("_adaptive_avg_pool2d adaptive_max_pool2d")
def _pool(op: Operation) -> Origin:
    origin = _reduced(op.origin(op.inputs[0]), [x for x in (-2, -1) if op.outputs[0].shape[x] == 1])
    if any(label.varies(-1) or label.varies(-2) for label in labels_of(origin)):
        raise Untraceable
    return origin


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
            if label.varies(axis):
                if named.get("transposed") or named.get("ceil_mode"):
                    raise Untraceable
                span, count = dilation * (size - 1) + 1, op.outputs[0].shape[axis]
                label = _window_ends(label, axis, span - 2 * padding, stride, count)
        return label

    whole = [axis for axis, _ in windows if op.outputs[0].shape[axis] == 1]  # as in pooling
    origin = _reduced(op.origin(op.inputs[0]), whole + [1] * convolves)
    return tuple(map(move, origin)) if isinstance(origin, tuple) else origin


def _window_ends(label: Label, axis: int, span: int, stride: int, count: int) -> Label:
    """`span` is the inputs that the first window needs. Padding that was added first lowers it."""
    index, before, added = label.index.movedim(axis, -1), 0, 0
    if label.gaps and len(real := (index != GAP).reshape(-1, index.shape[-1]).any(0).nonzero()):
        before, added = int(real[0]), index.shape[-1] - 1 - int(real[-1] - real[0])
    lost = max(span - 1 - added, 0)
    ends = (before + lost + stride * torch.arange(count, device="cpu")).clamp_max(index.shape[-1])
    index = pad(index, (0, 1), value=GAP)[..., ends].movedim(-1, axis)
    return label.moved(index, gaps=True, windowed=label.windowed or stride > 1 or lost > 0)
