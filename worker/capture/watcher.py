"""Handing a model's activations to streams."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.core.errors import IncompleteError, InputError
from eigenstream.core.linalg.precision import isolated
from eigenstream.worker.capture.hooks import Hooks, eagerly, recomputing
from eigenstream.worker.capture.layers import (
    ActivationSite,
    Layer,
    channel_axis,
    named_modules,
    refuse_shards,
    select,
    tensor_in,
)
from eigenstream.worker.capture.masks import Masks
from eigenstream.worker.capture.selection import Selection

# Takes n×streams×d rows, and the mask of those that count.
RowSink = Callable[[Tensor, Tensor | None], None]
# Streams by name: one, or heads that lie side by side.
Sites = dict[str, ActivationSite]
# Given those, their layer and their rows' type, returns what takes the rows.
SinkFactory = Callable[[Sites, Layer, torch.dtype], RowSink]
Outlet = tuple[list[ActivationSite], RowSink]


class Watcher:
    """Reads the chosen activations in each forward, and keeps none of them."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        sinks: SinkFactory,
        selection: Selection,
    ) -> None:
        self.modules = named_modules(model)
        if any(isinstance(module, nn.DataParallel) for module in model.modules()):
            raise InputError(
                "nn.DataParallel copies its model at each call; use DistributedDataParallel"
            )
        self._sinks = sinks
        self._names: set[str] = set()
        self._lock = threading.Lock()
        self._hooks = Hooks()
        self._watches = [
            _Watch(name, layer) for layer in layers for name in select(layer.pattern, self.modules)
        ]
        if not self._watches:
            raise InputError("no layers were given")
        names = [watch.name for watch in self._watches]
        self.masks = Masks(self._hooks, self.modules, names, selection.skip_first, selection.mask)
        for watch in self._watches:
            observe = eagerly(partial(self._observe, watch))
            self._hooks.add(self.modules[watch.name], watch.layer.on, observe)
        self.masks.forget_after_each_call()

    def close(self) -> None:
        self._hooks.remove()

    def check_all_ran(self, sites: Iterable[ActivationSite]) -> None:
        """Name the watched modules that none of these streams came from."""
        ran = {(site.module, site.on) for site in sites}
        idle = [watch.name for watch in self._watches if (watch.name, watch.layer.on) not in ran]
        if idle:
            more = f" and {len(idle) - 5} more" if len(idle) > 5 else ""
            raise IncompleteError(f"{', '.join(map(repr, idle[:5]))}{more} never ran")

    def _observe(self, watch: _Watch, value: Any) -> None:
        if recomputing():
            return
        tensor = tensor_in(value, watch.layer.index, watch.name).detach()
        with self._lock, isolated():  # once for all the streams
            watch.outlets = watch.outlets or self._open(watch, tensor)
            first = watch.outlets[0][0][0]
            first.check(tensor)
            tensor = tensor.movedim(first.axis, -1)
            rows, keep = tensor.reshape(-1, first.width), self.masks.keep(watch.name, tensor)
            if keep is not None and keep.is_cpu:  # only the kernels read a mask for nothing
                rows, keep = rows if keep.all() else rows[keep], None
            for sites, take in watch.outlets:
                own = rows[:, sites[0].start : sites[-1].stop]
                take(own.unflatten(1, (len(sites), sites[0].stop - sites[0].start)), keep)

    def _open(self, watch: _Watch, tensor: Tensor) -> list[Outlet]:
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
        runs: list[Sites] = []
        stop = None
        for stream, site in streams.items():
            if not (layer.head_width and site.start == stop):
                runs.append({})
            runs[-1][stream], stop = site, site.stop
        outlets = [(list(run.values()), self._sinks(run, layer, tensor.dtype)) for run in runs]
        self._names.update(streams)
        return outlets


@dataclass
class _Watch:
    """One watched module, and each stream that is cut from its activation."""

    name: str
    layer: Layer
    outlets: list[Outlet] = field(default_factory=list)
