"""What to watch in a module, and where the channels are in what it takes or gives."""

from __future__ import annotations

import copy
import sys
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.worker.capture.selection import Selection

_CHANNELS_FIRST = (
    nn.modules.conv._ConvNd,
    nn.modules.batchnorm._NormBase,
    nn.modules.pooling._MaxPoolNd,
    nn.modules.pooling._AvgPoolNd,
    nn.modules.pooling._AdaptiveAvgPoolNd,
    nn.GroupNorm,
)
_CHANNELS_LAST = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm)
_DECLARED_WIDTHS = {
    "output": ("out_features", "output_size"),
    "input": ("in_features", "input_size"),
}


@dataclass(frozen=True)
class Layer:
    """Modules to watch, and how to cut their activations into streams.

    In `pattern`, `*` matches within one part of a dotted name and `**` across parts.
    `parts` splits a fused output: into equal parts by name, with None for one to skip, or into
    named (start, stop) ranges. `head_width` then gives each head a stream of its own.
    `experts` gives each expert of a fused module one, at that module or at one within it.
    """

    pattern: str
    on: str = "output"
    rank: float | None = None  # below 1, a share of the variance
    parts: Sequence[str | None] | Mapping[str, tuple[int, int]] | None = None
    head_width: int | None = None
    axis: int | None = None  # of the channels, where the model does not make it plain
    index: int | str = 0  # which tensor, of several that the module takes or gives, or its key
    experts: bool = False
    head_axis: int | None = None  # where heads have an axis, and the model does not make it plain

    def __post_init__(self) -> None:
        if self.on not in ("output", "input"):
            raise InputError(f"on must be 'output' or 'input', not {self.on!r}")

    def stem(self, module: str) -> str:
        """What the names of its streams begin with."""
        side = ":input" if self.on == "input" else ""
        return (module or "model") + side + (f":{self.index}" if self.index else "")

    def cut(self, whole: ActivationSite) -> Iterator[tuple[str, ActivationSite]]:
        """Each stream's name and site."""
        module, width, expert = whole.module, whole.width, whole.expert
        stem = self.stem(module) + ("" if expert is None else f".{expert}")
        for part, (start, stop) in self._ranges(module, width).items():
            step = self.head_width or stop - start
            if not 0 <= start < stop <= width or step < 1 or (stop - start) % step:
                raise InputError(
                    f"{module!r}: channels {start}–{stop} of {width} do not split as asked"
                )
            for head, first in enumerate(range(start, stop, step)):
                name = stem + (f".{part}" if part else "") + (f".{head}" if self.head_width else "")
                yield name, replace(whole, start=first, stop=first + step)

    def _ranges(self, module: str, width: int) -> Mapping[str, tuple[int, int]]:
        if isinstance(self.parts, Mapping):
            return self.parts
        names = self.parts or [""]
        each, left = divmod(width, len(names))
        if left:
            raise InputError(
                f"{module!r} has {width} channels, which is not {len(names)} equal parts"
            )
        kept = ((i, name) for i, name in enumerate(names) if name is not None)
        return {name: (i * each, (i + 1) * each) for i, name in kept}


@dataclass(frozen=True)
class ActivationSite:
    """Where one stream's rows are: channels `start` to `stop`, of `width`, along `axis`."""

    module: str
    on: str
    index: int | str
    axis: int
    start: int
    stop: int
    width: int
    expert: int | None = None  # of those that one fused module runs
    head_axis: int | None = None  # if there is one, the heads' channels count as side by side
    rows: Selection | None = None  # result format 1 did not record how they were chosen
    pool: str | None = None  # how a sample's positions make one row, if they do

    @classmethod
    def of(cls, layer: Mapping[str, Any]) -> ActivationSite:
        """From what `describe` gave."""
        rows = Selection(**layer["rows"]) if "rows" in layer else None
        return cls(**{**layer, "rows": rows})

    def channels_last(self, tensor: Tensor) -> Tensor:
        """The module's tensor, with all `width` channels on its last axis."""
        moved = self._moved(as_dense(tensor))
        moved = moved if self.head_axis is None else moved.flatten(-2)
        if (width := moved.shape[-1]) != self.width:
            raise InputError(f"{self.module!r} has {width} channels, where it had {self.width}")
        return moved

    def laid_out_as(self, tensor: Tensor, values: Tensor) -> Tensor:
        """The way back from `channels_last`."""
        if self.head_axis is not None:
            heads = as_dense(tensor).shape[self.head_axis]
            values = values.unflatten(-1, (heads, -1)).movedim(-2, self.head_axis)
        whole = values.movedim(-1, self.axis)
        whole = whole.contiguous() if tensor.is_contiguous() else whole
        if not tensor.is_nested:
            return whole
        samples = whole.split([len(sample) for sample in tensor.unbind()])
        return torch.nested.as_nested_tensor(list(samples), layout=tensor.layout)

    def of_rows[Flags: (Tensor, Tensor | None)](self, flags: Flags) -> Flags:
        """From flags over all the tensor's axes but its channels', those of `channels_last`."""
        return flags if flags is None or self.head_axis is None else flags.select(self.head_axis, 0)

    def _moved(self, tensor: Tensor) -> Tensor:
        moved = tensor.movedim(self.axis, -1)
        return moved if self.head_axis is None else moved.movedim(self.head_axis, -2)

    def describe(self) -> dict[str, Any]:
        """As results, checkpoints and states store it."""
        stored = ("module", "on", "index", "axis", "start", "stop", "width")
        found = {name: getattr(self, name) for name in stored}
        rare = {"expert": self.expert, "head_axis": self.head_axis, "pool": self.pool}
        found |= {name: value for name, value in rare.items() if value is not None}
        return found | ({"rows": self.rows.describe()} if self.rows else {})


def tensor_in(value: Any, index: int | str, module: str) -> Tensor:
    """The index-th tensor in a module's output or in its (args, kwargs), or the one of that key."""
    found = list(_tensors(value))
    if isinstance(index, str):
        if (named := next((tensor for key, tensor in found if key == index), None)) is None:
            keys = listed([key for key, _ in found if isinstance(key, str)], 9) or "no keys"
            raise InputError(f"{module!r} has no tensor under {index!r} there; it has {keys}")
        return named
    if not 0 <= index < len(found):
        raise InputError(f"{module!r} has {len(found)} tensors there, so none has index {index}")
    return found[index][1]


def _tensors(value: Any, key: Any = None) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, Mapping):
        for own, inner in value.items():
            yield from _tensors(inner, own)
    elif (
        not (leaves := torch.utils._pytree.tree_leaves(value, _is_mapping))
        or leaves[0] is not value
    ):
        for leaf in leaves:
            yield from _tensors(leaf)


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping)


def as_dense(tensor: Tensor) -> Tensor:
    """A nested tensor's samples end to end, or any other as it is."""
    return torch.cat(tensor.unbind()) if tensor.is_nested else tensor


def with_tensor(value: Any, old: Tensor, new: Tensor) -> Any:
    def swap(leaf: Any) -> Any:
        if isinstance(leaf, UserDict):
            leaf = copy.copy(leaf)
            leaf.data = with_tensor(leaf.data, old, new)
        return new if leaf is old else leaf

    return torch.utils._pytree.tree_map(swap, value)


def channel_axis(name: str, tensor: Tensor, modules: Mapping[str, nn.Module]) -> int:
    """−1 or 1, by the module's own kind or else by the widths of the model's other layers."""
    module, shape = modules[name], tensor.shape
    if tensor.ndim <= 2:
        return -1
    if isinstance(module, _CHANNELS_FIRST) or vars(module).get("data_format") == "channels_first":
        return 1
    if isinstance(module, _CHANNELS_LAST) or type(module).__name__.endswith("RMSNorm"):
        return -1
    convolutions = [m for m in modules.values() if isinstance(m, nn.modules.conv._ConvNd)]
    fitting = [m for m in convolutions if len(m.kernel_size) == tensor.ndim - 2]
    first = {n for m in fitting for n in (m.in_channels, m.out_channels)}
    if tensor.ndim == 3 and not first:
        return -1
    last = {n for m in modules.values() if isinstance(m, _CHANNELS_LAST) for n in _widths(m)}
    if (shape[1] in first) == (shape[-1] in last):
        raise InputError(
            f"{name!r} has shape {tuple(shape)}, and either axis could be its channels; "
            f"say which with Layer({name!r}, axis=...)"
        )
    return 1 if shape[1] in first else -1


def _widths(module: nn.Module) -> list[int]:
    names = ("in_features", "out_features", "embedding_dim")
    return [*getattr(module, "normalized_shape", ())[-1:], *(getattr(module, n, -1) for n in names)]


def refuse_shards(
    name: str, on: str, tensor: Tensor, width: int, modules: Mapping[str, nn.Module]
) -> None:
    """Under tensor parallelism each rank sees other channels, which must never be pooled."""
    module = modules[name]
    linear = any(weight.ndim == 2 for weight in module.parameters())
    sharded = linear and any(
        getattr(module, attribute, width) != width for attribute in _DECLARED_WIDTHS[on]
    )
    if distributed := sys.modules.get("torch.distributed.tensor"):
        sharded |= isinstance(tensor, distributed.DTensor)
        # An activation has no weights, and may lie between a layer's two sharded halves.
        if next(module.parameters(), None) is None:
            siblings = modules[name.rpartition(".")[0]].parameters()
            sizes = [
                (weight.to_local().shape[placement.dim], weight.shape[placement.dim])
                for weight in siblings
                if isinstance(weight, distributed.DTensor) and weight.ndim == 2
                for placement in weight.placements
                if isinstance(placement, distributed.Shard)
            ]
            sharded |= width in {part for part, _ in sizes} - {whole for _, whole in sizes}
    if sharded:
        raise InputError(
            f"{name!r} is a tensor-parallel shard; watch a layer whose channels are whole"
        )
