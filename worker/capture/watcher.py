"""Handing a model's activations to streams."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from eigenstream.core.checks import listed
from eigenstream.core.errors import IncompleteError, InputError
from eigenstream.core.linalg.precision import isolated
from eigenstream.worker.capture.experts import Turn
from eigenstream.worker.capture.hooks import Hooks
from eigenstream.worker.capture.layers import (
    ActivationSite,
    Layer,
    as_dense,
    channel_axis,
    named_modules,
    refuse_shards,
    select,
)
from eigenstream.worker.capture.places import Place, RowFlags, hook_places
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
        self._sinks, self._selection = sinks, selection
        self._names: set[str] = set()
        self._lock = threading.Lock()
        self._hooks = Hooks()
        self._watches = [
            _Watch(name, layer) for layer in layers for name in select(layer.pattern, self.modules)
        ]
        if not self._watches:
            raise InputError("no layers were given")
        places = [
            Place(w.name, w.layer.on, w.layer.index, w.layer.experts, partial(self._observe, w))
            for w in self._watches
        ]
        try:
            found = hook_places(self._hooks, model, self.modules, places, selection, changes=False)
        except BaseException:
            self.close()
            raise
        assert found is not None
        self.positions = found

    def close(self) -> None:
        self._hooks.remove()

    def check_all_ran(self, sites: Iterable[ActivationSite]) -> list[str]:
        """The watched modules that none of these streams came from.

        That is an error, unless they may be experts: by name, or as others of their glob ran.
        """
        ran = {(site.module, site.on) for site in sites}
        idle = [watch for watch in self._watches if (watch.name, watch.layer.on) not in ran]
        busy = {id(watch.layer) for watch in self._watches if (watch.name, watch.layer.on) in ran}
        missing = [
            watch.name
            for watch in idle
            if id(watch.layer) not in busy and not (ran and "expert" in watch.name.lower())
        ]
        if missing:
            raise IncompleteError(f"{listed(missing)} never ran")
        return [watch.layer.stem(watch.name) for watch in idle]

    def _observe(self, watch: _Watch, tensor: Tensor, flags: RowFlags, turn: Turn | None) -> None:
        with self._lock, isolated():  # once for all the streams
            if not watch.outlets:
                experts = range(turn.experts.count) if turn else [None]
                watch.outlets = {each: self._open(watch, tensor, each) for each in experts}
            outlets = watch.outlets[turn.expert if turn else None]
            (first := outlets[0][0][0]).check(tensor)
            keep, tensor = flags(first.axis), as_dense(tensor.detach()).movedim(first.axis, -1)
            if keep is not None:
                tensor, keep = tensor.expand(*keep.shape, -1), keep.reshape(-1)
            rows = tensor.reshape(-1, first.width)
            if keep is not None and keep.is_cpu:  # only the kernels read a mask for nothing
                rows, keep = rows if keep.all() else rows[keep], None
            for sites, take in outlets:
                own = rows[:, sites[0].start : sites[-1].stop]
                take(own.unflatten(1, (len(sites), sites[0].stop - sites[0].start)), keep)

    def _open(self, watch: _Watch, tensor: Tensor, expert: int | None) -> list[Outlet]:
        name, layer, tensor = watch.name, watch.layer, as_dense(tensor)
        if not tensor.is_floating_point() or tensor.ndim == 0:
            raise InputError(f"{name!r} has no floating-point activations at its {layer.on}")
        axis = channel_axis(name, tensor, self.modules) if layer.axis is None else layer.axis
        if not -tensor.ndim <= axis < tensor.ndim:
            raise InputError(f"{name!r} has shape {tuple(tensor.shape)}, which has no axis {axis}")
        refuse_shards(name, layer.on, tensor, tensor.shape[axis], self.modules)
        streams = dict(layer.cut(name, axis, tensor.shape[axis], expert, self._selection))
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
    outlets: dict[int | None, list[Outlet]] = field(default_factory=dict)  # by fused expert
