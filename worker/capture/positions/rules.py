"""How each of torch's operators moves positions.

A rule takes an `Operation`, and gives the origin of its output, or a list with one for each output.
Most apply the operator itself to the labels' indices, which have no channels and so are small.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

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
    labels_of,
    merged,
    unbroadcast,
)


@dataclass
class Operation:
    """One call of an operator, some of whose inputs have labels."""

    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    origin: Callable[[Tensor], Origin]

    @cached_property
    def named(self) -> dict[str, Any]:
        """Every argument, defaults too, by its name in the operator's schema."""
        arguments = self.operator._schema.arguments
        given = {each.name: value for each, value in zip(arguments, self.args, strict=False)}
        return {each.name: each.default_value for each in arguments} | given | self.kwargs

    @property
    def shape(self) -> torch.Size:
        """Of the first input."""
        return self.inputs[0].shape

    @property
    def ndim(self) -> int:
        """Of the first output."""
        return self.outputs[0].ndim

    def each(self, move: Callable[[Label], Label], tensor: Tensor | None = None) -> Origin:
        """The origin of a tensor, or else of the first input, with each of its labels moved."""
        origin = self.origin(self.inputs[0] if tensor is None else tensor)
        return tuple(map(move, origin)) if isinstance(origin, tuple) else origin


Rule = Callable[[Operation], Origin | list[Origin]]
_RULES: dict[str, Rule] = {}


@cache
def rule_for(operator: Any) -> Rule | None:
    if getattr(operator, "namespace", None) != "aten":
        return None
    name = operator.overloadpacket.__name__.removesuffix("_")
    if torch.Tag.pointwise in operator.tags:
        return _elementwise
    if name.startswith("_scaled_dot_product") and "math" not in name:
        return _attention
    return _RULES.get(name)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


# Positions stay where they are.


@_rule("masked_fill where floor_divide rsub _prelu_kernel complex")
def _elementwise(op: Operation) -> Origin:
    return merged(map(op.origin, op.inputs), op.ndim)


@_rule("""
    _to_copy alias detach lift_fresh zeros_like ones_like full_like rand_like randn_like fill zero
    bernoulli uniform normal native_dropout _softmax _safe_softmax _log_softmax cumsum cumprod tril
    triu glu hardswish log_sigmoid_forward mish masked_scatter index_fill native_layer_norm
    _fused_rms_norm native_group_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update
    _transformer_encoder_layer_fwd _native_multi_head_attention mkldnn_rnn_layer _cudnn_rnn
    _grouped_mm linalg_solve_triangular
""")
def _same(op: Operation) -> list[Origin]:
    """The first output lies as the first input does, though it may have other channels."""
    first = op.origin(op.inputs[0])
    return [first if labels_of(first) else max(first, Unlabelled.UNSEEN)]


@_rule("copy")
def _copy(op: Operation) -> Origin:
    source = op.origin(op.inputs[1])
    kept = source in (Unlabelled.CONSTANT, Unlabelled.FREE) and labels_of(op.origin(op.inputs[0]))
    return kept or merged([source], op.ndim)


# Positions are laid out anew.


@_rule("""
    t transpose permute select slice unsqueeze squeeze expand diagonal unfold split
    split_with_sizes unbind unsafe_split
""")
def _view(op: Operation) -> list[Origin]:
    def views(label: Label) -> list[Label]:
        found = op.operator(label.index.expand(op.shape).detach(), *op.args[1:], **op.kwargs)
        return [label.moved(index) for index in ([found] if isinstance(found, Tensor) else found)]

    return list(zip(*map(views, labels_of(op.origin(op.inputs[0]))), strict=True))


@_rule("view _unsafe_view _reshape_alias view_as_complex view_as_real")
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


@_rule("flip roll")
def _turn(op: Operation) -> Origin:
    if not op.named["dims"]:
        raise Untraceable
    return op.each(lambda label: label.moved(op.operator(label.index, *op.args[1:])))


@_rule("repeat")
def _repeat(op: Operation) -> Origin:
    def move(label: Label) -> Label:
        index = label.index[(None,) * (op.ndim - label.index.ndim)]
        times = [n if size > 1 else 1 for n, size in zip(op.args[1], index.shape, strict=True)]
        return label.moved(index.repeat(times))

    return op.each(move)


@_rule("constant_pad_nd reflection_pad1d replication_pad1d")
def _pad(op: Operation) -> Origin:
    def move(label: Label) -> Label:
        amounts = [n * label.varies(-1 - at // 2) for at, n in enumerate(op.args[1])]
        gaps = label.gaps or max(amounts, default=0) > 0
        return label.moved(pad(label.index, amounts, value=GAP), gaps=gaps)

    return op.each(move)


@_rule("cat stack")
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
    if channels or len(parts) <= 1:
        return merged([origin for origin, _ in parts], op.ndim)
    # A sequence may have two labels on one tensor, of which the first stands for its rows.
    grids = dict.fromkeys(label.grid for label in labels)
    return tuple(_joined(parts, axis, grid) for grid in grids)


def _joined(parts: Sequence[tuple[Origin, int]], axis: int, grid: Grid) -> Label:
    own = [next((x for x in labels_of(origin) if x.grid == grid), None) for origin, _ in parts]
    found = [label for label in own if label]
    if len({label.pooled for label in found}) > 1:
        raise Untraceable
    shapes = [[*x.index.shape[:axis], 1, *x.index.shape[axis + 1 :]] for x in found]
    shape, pieces, gaps = list(torch.broadcast_shapes(*shapes)), [], False
    device = max((label.index.device for label in found), key=lambda place: place.type != "cpu")
    for label, (origin, size) in zip(own, parts, strict=True):
        gap = not label and origin != Unlabelled.FREE and not labels_of(origin)
        index = label.index if label else torch.tensor(GAP if gap else OTHER, device="cpu")
        gaps, shape[axis] = gaps or gap or bool(label and label.gaps), size
        found[0].refuse_size(shape)
        pieces.append(to_device(index, device).expand(shape))
    flags = {flag: any(getattr(x, flag) for x in found) for flag in ("routed", "windowed")}
    return found[0].moved(torch.cat(pieces, axis), gaps=gaps, **flags).tidied()


# Positions are picked by the data, as a router's are.


@_rule("embedding")
def _look_up(op: Operation) -> Origin:
    table, keys = op.inputs[:2]
    rest = (..., *[None] * (table.ndim - 1))
    if labels_of(op.origin(table)):
        return op.each(lambda label: _indexed(label, table.shape, [keys]))
    return op.each(lambda label: label.moved(label.index[rest]), keys)


@_rule("index")
def _index(op: Operation) -> Origin:
    keys = op.args[1]
    if labels_of(op.origin(op.inputs[0])):
        return op.each(lambda label: _indexed(label, op.shape, keys))
    if len(keys) > 1 or keys[0].dtype == torch.bool:
        return Unlabelled.UNSEEN
    return _look_up(op)


def _indexed(label: Label, shape: Sequence[int], keys: Sequence[Tensor | None]) -> Label:
    axes = _keyed_axes(keys)
    if any(map(label.varies, axes)):
        device = _device(keys)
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


def _device(keys: Sequence[Tensor | None]) -> torch.device:
    return max((key.device for key in keys if key is not None), key=lambda x: x.type != "cpu")


@_rule("index_select")
def _index_select(op: Operation) -> Origin:
    axis, keys = op.args[1] % op.ndim, op.args[2].view(-1)
    if labels_of(op.origin(op.inputs[0])):
        return op.each(lambda label: _indexed(label, op.shape, [*[None] * axis, keys]))
    shape = [-1 if each == axis else 1 for each in range(op.ndim)]
    return op.each(lambda label: label.moved(label.index.reshape(shape)), op.args[2])


@_rule("gather")
def _gather(op: Operation) -> Origin:
    if not labels_of(op.origin(op.inputs[0])):
        return op.origin(op.args[2])
    return op.each(lambda label: _gathered(label, op.args[1], op.args[2]))


@_rule("sort topk")
def _sort(op: Operation) -> Origin:
    return op.each(lambda label: _gathered(label, op.named["dim"], op.outputs[1]))


def _gathered(label: Label, axis: int, keys: Tensor) -> Label:
    if not label.varies(axis):
        return label
    label.refuse_size((keys := unbroadcast(keys)).shape)
    index = to_device(label.index, keys.device).take_along_dim(keys, axis)
    return label.moved(index, routed=True).tidied()


@_rule("index_put _index_put_impl index_add index_copy")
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
        device = _device(keys)
        start = held.index if held else torch.tensor(GAP, device="cpu")
        whole = to_device(start, device).expand(shape).contiguous()
        whole = torch.ops.aten.index_put(whole, keys, to_device(index, device))
        return label.moved(whole, routed=True, gaps=label.gaps or not held or held.gaps).tidied()

    if labels_of(source := op.origin(values)):
        return op.each(put, values)
    if source > Unlabelled.FREE:
        return Unlabelled.LOST
    return merged([op.origin(target), source], op.ndim)


@_rule("scatter scatter_add scatter_reduce")
def _scatter(op: Operation) -> Origin:
    axis, keys = op.args[1] % op.ndim, unbroadcast(op.args[2])
    if not any(x.varies(axis) for tensor in op.inputs[1:] for x in labels_of(op.origin(tensor))):
        return _elementwise(op)
    if len(op.inputs) < 3:
        return op.origin(op.inputs[0])

    def put(label: Label) -> Label:
        places, index = torch.broadcast_tensors(keys, to_device(label.index, keys.device))
        shape = [op.shape[each] if each == axis else n for each, n in enumerate(places.shape)]
        label.refuse_size(shape)
        whole = index.new_full(shape, GAP).scatter(axis, places, index)
        return label.moved(whole, routed=True, gaps=True).tidied()

    return labels_of(op.each(put, op.inputs[2])) or Unlabelled.LOST


# Positions are summed over.


@_rule("""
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


@_rule("mm bmm matmul addmm baddbmm _int_mm _scaled_mm")
def _product(op: Operation) -> Origin:
    added = "beta" in op.named
    left, right = op.inputs[added : added + 2]
    if min(left.ndim, right.ndim) < 2:
        return Unlabelled.UNSEEN
    factors = _reduced(op.origin(left), [-1]), _reduced(op.origin(right), [-2])
    return merged([*factors, *map(op.origin, op.inputs[:added])], op.ndim)


@_rule("linear")
def _linear(op: Operation) -> Origin:
    """In inference mode it comes whole, and quantised weights need it so."""
    if labels_of(op.origin(op.inputs[1])) or op.inputs[1].ndim != 2:
        return Unlabelled.UNSEEN
    return _reduced(op.origin(op.inputs[0]), [-1])


def _attention(op: Operation) -> list[Origin]:
    queries, _, values = map(op.origin, op.inputs[:3])
    return [_reduced(values, [-2]) if queries == Unlabelled.CONSTANT else queries]


@_rule("convolution avg_pool2d max_pool2d_with_indices")
def _slide(op: Operation) -> Origin:
    """An output stands for the last input that a sample must have, on its own, to give it."""
    named, convolves = op.named, "weight" in op.named
    kernel = named["weight"].shape[2:] if convolves else named["kernel_size"]
    count = op.ndim - 2 if convolves else 2

    def each(values: Any) -> list[int]:
        values = [values] if isinstance(values, int) else list(values)
        return values * count if len(values) == 1 else values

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
