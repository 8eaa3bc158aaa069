"""Handing a model's activations to streams."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from eigenstream.core.checks import listed
from eigenstream.core.errors import IncompleteError, InputError
from eigenstream.core.linalg.precision import isolated
from eigenstream.worker.capture.hooks import Hooks
from eigenstream.worker.capture.layers import (
    ActivationSite,
    Layer,
    as_dense,
    channel_axis,
    refuse_shards,
)
from eigenstream.worker.capture.modules import named_modules, select
from eigenstream.worker.capture.places import Place, Sighting, hook_places
from eigenstream.worker.capture.selection import Selection

# Takes n×streams×d rows, the mask of those that count, and whether the last sink took the same.
RowSink = Callable[[Tensor, Tensor | None, bool], None]
# Streams by name: one, or heads that lie side by side.
Sites = dict[str, ActivationSite]
type Outlets[Sink] = list[tuple[list[ActivationSite], Sink]]


class BaseWatcher[Sink](ABC):
    """Hooks the chosen layers, and cuts each one's activation into streams when it first runs.

    Given some streams, their layer and their rows' type, `sinks` returns what takes the rows.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        sinks: Callable[[Sites, Layer, torch.dtype], Sink],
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
            Watch[Sink](name, layer)
            for layer in layers
            for name in select(layer.pattern, self.modules)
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

    @property
    def names(self) -> list[str]:
        """Of the streams of all layers that have run, with those of their idle experts."""
        with self._lock:
            return sorted(self._names)

    @property
    def places(self) -> list[tuple[str, str]]:
        """Each watched module's name, with "input" or "output"."""
        return [(watch.name, watch.layer.on) for watch in self._watches]

    def reopen(self) -> None:
        """Ask for new sinks when each layer next runs."""
        with self._lock:
            self._names.clear()
            for watch in self._watches:
                watch.outlets = {}

    def check_all_ran(self, sites: Iterable[ActivationSite]) -> list[str]:
        """The watched modules that none of these streams came from.

        That is an error, unless they may be experts: by name, or as others of their glob ran.
        """
        ran = {(site.module, site.on) for site in sites}
        ran |= {(watch.name, watch.layer.on) for watch in self._watches if watch.outlets}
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

    def _observe(self, watch: Watch[Sink], seen: Sighting) -> None:
        with self._lock, isolated():  # once for all the streams
            if not watch.outlets:
                whole, dtype = self._site(watch, seen), seen.tensor.dtype
                watch.outlets = {
                    expert: self._open(watch.layer, replace(whole, expert=expert), dtype)
                    for expert in (range(seen.turn.experts.count) if seen.turn else [None])
                }
            self._take(watch, seen, watch.outlets[seen.expert])

    @abstractmethod
    def _take(self, watch: Watch[Sink], seen: Sighting, outlets: Outlets[Sink]) -> None:
        """Hand one tensor to its streams."""

    def _site(self, watch: Watch[Sink], seen: Sighting) -> ActivationSite:
        """Of all the channels."""
        name, layer, tensor = watch.name, watch.layer, as_dense(seen.tensor)
        if not tensor.is_floating_point() or tensor.ndim == 0:
            raise InputError(f"{name!r} has no floating-point activations at its {layer.on}")
        axis = channel_axis(name, tensor, self.modules) if layer.axis is None else layer.axis
        for each in (axis, layer.head_axis or 0):
            if not -tensor.ndim <= each < tensor.ndim:
                raise InputError(
                    f"{name!r} has shape {tuple(tensor.shape)}, which has no axis {each}"
                )
        width, heads = tensor.shape[axis], layer.head_axis
        refuse_shards(name, layer.on, tensor, width, self.modules)
        by_head = layer.head_width == width and tensor.ndim == 4 and axis in (3, -1)
        if by_head and heads is None and (heads := seen.head_axis()) is None:
            raise InputError(f"say which axis has the heads, by Layer({name!r}, head_axis=...)")
        if heads is not None:
            if (heads := heads % tensor.ndim) >= axis % tensor.ndim:
                raise InputError(f"{name!r}: the heads' axis must come before the channels'")
            width *= tensor.shape[heads]
        place = name, layer.on, layer.index, axis, 0, width, width
        return ActivationSite(*place, head_axis=heads, rows=self._selection)

    def _open(self, layer: Layer, whole: ActivationSite, dtype: torch.dtype) -> Outlets[Sink]:
        if whole.head_axis is not None and not layer.head_width:
            raise InputError(f"{whole.module!r}: head_axis goes with head_width")
        streams = dict(layer.cut(whole))
        if twice := self._names.intersection(streams):
            raise InputError(f"two of the layers given both match {min(twice)!r}")
        runs: list[Sites] = []
        stop = None
        for stream, site in streams.items():
            if not (layer.head_width and site.start == stop):
                runs.append({})
            runs[-1][stream], stop = site, site.stop
        outlets = [(list(run.values()), self._sinks(run, layer, dtype)) for run in runs]
        self._names.update(streams)
        return outlets


class Watcher(BaseWatcher[RowSink]):
    """Gives each activation's rows to its sinks at once, and keeps none of them."""

    _last: _Seen | None = None

    def _take(self, watch: Watch[RowSink], seen: Sighting, outlets: Outlets[RowSink]) -> None:
        first = outlets[0][0][0]
        tensor = first.channels_last(seen.tensor.detach())
        again = self._repeats(watch, seen.tensor, keep := first.of_rows(seen.flags(first.axis)))
        if keep is not None:
            tensor, keep = tensor.expand(*keep.shape, -1), keep.reshape(-1)
        rows = tensor.reshape(-1, first.width)
        if keep is not None and keep.is_cpu:  # only the kernels read a mask for nothing
            rows, keep = rows if keep.all() else rows[keep], None
        for sites, take in outlets:
            own = rows[:, sites[0].start : sites[-1].stop]
            take(own.unflatten(1, (len(sites), sites[0].stop - sites[0].start)), keep, again)

    def _repeats(self, watch: Watch[RowSink], tensor: Tensor, keep: Tensor | None) -> bool:
        """Whether the last hook saw these very rows: as one input of two linear layers."""
        layer, last, self._last = watch.layer, self._last, None
        whole = layer.on == "input" and not (layer.parts or layer.head_width) and layer.axis is None
        # In inference mode nothing shows whether a tensor has been changed in place.
        if whole and hasattr(self.modules[watch.name], "in_features") and not tensor.is_inference():
            state = tensor._version, None if keep is None else (keep.data_ptr(), keep.stride())
            self._last = _Seen(weakref.ref(tensor), state, keep)
            return last is not None and last.tensor() is tensor and last.state == state
        return False


@dataclass(frozen=True)
class _Seen:
    tensor: weakref.ref[Tensor]
    state: object
    keep: Tensor | None  # held, so that no other flags can take its address


@dataclass
class Watch[Sink]:
    """One watched module, and each stream that is cut from its activation."""

    name: str
    layer: Layer
    outlets: dict[int | None, Outlets[Sink]] = field(default_factory=dict)  # by fused expert
