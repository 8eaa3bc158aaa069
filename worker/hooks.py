"""Forward hooks that hand a model's activations to feeds."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from eigenstream.core.errors import IncompleteError, InputError
from eigenstream.worker.layers import (
    Layer,
    Place,
    channel_axis,
    named_modules,
    refuse_shards,
    select,
    tensor_in,
)
from eigenstream.worker.masks import Call, owner_of, rows_to_keep

Taker = Callable[[Tensor, Tensor | None], None]  # of rows, and the mask of those that count
# Given a stream's name, its place, its layer and its rows' type, returns what takes the rows.
Opener = Callable[[str, Place, Layer, torch.dtype], Taker]


def recomputing() -> bool:
    """Whether this forward is activation checkpointing's second run, inside a backward."""
    return torch._C._current_graph_task_id() != -1


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, kept out of torch.compile's graphs, without importing the compiler for it."""

    def call(*args: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(
            *args
        )

    return call


class Hooks:
    """A set of hooks that come off together."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def add(self, module: nn.Module, on: str, hook: Callable[[Any], Any]) -> None:
        """`hook` gets the module's output, or its (args, kwargs), and may return a replacement."""
        if on == "output":
            handle = module.register_forward_hook(lambda _, __, output: hook(output))
        else:
            handle = module.register_forward_pre_hook(
                lambda _, *given: hook(given), with_kwargs=True
            )
        self._handles.append(handle)

    def commit(self) -> None:
        """Compiled code does not notice hooks that come or go, so have it compiled again."""
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()

    def remove(self) -> None:
        if self._handles:
            while self._handles:
                self._handles.pop().remove()
            self.commit()


class Watcher:
    """Reads the chosen activations in each forward, and keeps none of them."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        opener: Opener,
        skip_first: int = 0,
        mask_name: str | None = "attention_mask",
    ) -> None:
        self.modules = named_modules(model)
        if any(isinstance(module, nn.DataParallel) for module in model.modules()):
            raise InputError(
                "nn.DataParallel copies its model at each call; use DistributedDataParallel"
            )
        self.own_mask: Tensor | None = None
        self._opener, self._skip_first = opener, skip_first
        self._calls: dict[str, Call] = {}
        self._names: set[str] = set()
        self._lock = threading.Lock()
        self._hooks = Hooks()
        self._watches = [
            _Watch(name, layer) for layer in layers for name in select(layer.pattern, self.modules)
        ]
        if not self._watches:
            raise InputError("no layers were given")
        owners = {owner_of(watch.name, self.modules) for watch in self._watches}
        for owner in owners:
            self._hooks.add(
                self.modules[owner], "input", eagerly(partial(self._enter, owner, mask_name))
            )
        for watch in self._watches:
            self._hooks.add(
                self.modules[watch.name], watch.layer.on, eagerly(partial(self._observe, watch))
            )
        for owner in owners:  # last, so that a mask outlives its call for no module
            self._hooks.add(self.modules[owner], "output", eagerly(partial(self._leave, owner)))
        self._hooks.commit()

    def close(self) -> None:
        self._hooks.remove()
        self._calls.clear()

    def check_all_ran(self, places: Iterable[Place]) -> None:
        """Name the watched modules that none of these streams came from."""
        ran = {(place.module, place.on) for place in places}
        if idle := [
            watch.name for watch in self._watches if (watch.name, watch.layer.on) not in ran
        ]:
            more = f" and {len(idle) - 5} more" if len(idle) > 5 else ""
            raise IncompleteError(f"{', '.join(map(repr, idle[:5]))}{more} never ran")

    def _enter(
        self, owner: str, mask_name: str | None, given: tuple[Any, Mapping[str, Any]]
    ) -> None:
        self._calls[owner] = Call.of(self.modules[owner], *given, mask_name)

    def _leave(self, owner: str, _: Any) -> None:
        self._calls.pop(owner, None)

    def _observe(self, watch: _Watch, value: Any) -> None:
        if recomputing():
            return
        tensor = tensor_in(value, watch.layer.index, watch.name).detach()
        with self._lock:
            watch.outlets = watch.outlets or self._open(watch, tensor)
            first = watch.outlets[0][0]
            first.check(tensor)
            tensor = torch.atleast_2d(tensor.movedim(first.axis, -1))
            call = self._calls.get(owner_of(watch.name, self.modules), Call())
            call = call if self.own_mask is None else Call(self.own_mask, call.tokens, call.cached)
            keep = rows_to_keep(watch.name, tensor.shape[:-1], call, self._skip_first)
            rows, keep = (
                tensor.reshape(-1, first.width),
                None if keep is None else keep.to(tensor.device),
            )
            if keep is not None and keep.is_cpu:  # once for all the streams, and only if needed
                rows, keep = rows if keep.all() else rows[keep], None
            for place, take in watch.outlets:
                take(rows[:, place.start : place.stop], keep)

    def _open(self, watch: _Watch, tensor: Tensor) -> list[tuple[Place, Taker]]:
        name, layer = watch.name, watch.layer
        if not tensor.is_floating_point() or tensor.is_nested or tensor.ndim == 0:
            raise InputError(f"{name!r} has no dense floating-point activations at its {layer.on}")
        axis = channel_axis(name, tensor, self.modules) if layer.axis is None else layer.axis
        if not -tensor.ndim <= axis < tensor.ndim:
            raise InputError(f"{name!r} has shape {tuple(tensor.shape)}, which has no axis {axis}")
        refuse_shards(name, layer.on, tensor, tensor.shape[axis], self.modules)
        streams = dict(layer.cut(name, axis, tensor.shape[axis]))
        if twice := self._names.intersection(streams):
            raise InputError(f"two of the layers given both match {min(twice)!r}")
        outlets = [
            (place, self._opener(stream, place, layer, tensor.dtype))
            for stream, place in streams.items()
        ]
        self._names.update(streams)
        return outlets


class _Watch:
    def __init__(self, name: str, layer: Layer) -> None:
        self.name, self.layer = name, layer
        self.outlets: list[tuple[Place, Taker]] = []
