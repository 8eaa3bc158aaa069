"""Turning a model's forward into examples for heads: rows, with their targets and weights.

    def stream_for(examples: Examples) -> WorkerStream:
        return streams[examples.name]  # or a new one, of `examples.width` and `examples.outputs`

    watcher = ExampleWatcher(model, layers, HeadFeeds(stream_for).feed, selection, pool="mean")
    with closing(watcher):
        for batch, labels in batches:
            with watcher.targets(ForwardTargets.of(labels, task, weights)):
                model(**batch)

`HeadFeeds` is in `client/head_feeds.py`, and `ForwardTargets` in `targets.py`. The sink is called
once for each forward that succeeds, as it ends, with an `Examples` for each stream that ran. So the
streams have published by the time the model returns, and a refused forward reaches none of them.
To learn the streams' names, sites and widths beforehand, run a short forward with a sink that only
notes them. Labels of −100 serve for that.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from eigenstream.core.checks import listed, one_of
from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import Targets
from eigenstream.core.linalg.blocks import centred_codes
from eigenstream.core.linalg.precision import finite_rows, isolated, working_type
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.transfers import on_default_stream, to_device, to_host
from eigenstream.worker.capture.layers import ActivationSite, Layer
from eigenstream.worker.capture.pairing import Faults, by_position, pooling_faults
from eigenstream.worker.capture.places import Sighting
from eigenstream.worker.capture.pooling import POOLS, pooled
from eigenstream.worker.capture.positions.call import Call
from eigenstream.worker.capture.positions.labels import GAP
from eigenstream.worker.capture.positions.locations import Location
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.targets import Entries, ForwardTargets
from eigenstream.worker.capture.watcher import BaseWatcher, Outlets, Sites, Watch

Subspaces = Mapping[str, Subspace | None]  # by stream; None keeps its channels as they are


@dataclass(frozen=True)
class Examples:
    """What one run of a layer gives one stream. There may be no rows."""

    name: str
    site: ActivationSite
    rows: Tensor  # finite, and on the layer's device
    targets: Targets
    weights: Tensor | None
    dropped: int  # the rows that were left out as not finite

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def outputs(self) -> int:
        return self.targets.shape[1] if isinstance(self.targets, Tensor) else 0


class ExampleWatcher(BaseWatcher[Sites]):
    """Holds a copy of each watched layer's rows until the forward ends, and then waits once.

    With `subspaces`, which must name every stream, the rows are their codes.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        sink: Callable[[list[Examples]], None],
        selection: Selection,
        pool: str | None = None,
        subspaces: Subspaces | None = None,
    ) -> None:
        if pool is not None:
            one_of("pool", pool, *POOLS)
        self._sink, self._pool, self._coder = sink, pool, _Coder(subspaces)
        self._current = _Current()
        self._staged: WeakKeyDictionary[Call, list[_Staged]] = WeakKeyDictionary()
        super().__init__(model, layers, lambda sites, *_: sites, selection)
        self.positions.after_calls(self._hooks, self._finish)

    @contextmanager
    def targets(self, targets: ForwardTargets) -> Iterator[None]:
        """They serve this thread, for one forward of each layer."""
        before, self._current.block = self._current.block, _Block(targets)
        shapes = (targets.shape[:1],) if self._pool else (*targets.shapes, targets.shape[:1])
        try:
            with self.positions.locating(shapes):
                yield
        finally:
            self._current.block = before

    def _site(self, watch: Watch[Sites], seen: Sighting) -> ActivationSite:
        return replace(super()._site(watch, seen), pool=self._pool)

    def _take(self, watch: Watch[Sites], seen: Sighting, outlets: Outlets[Sites]) -> None:
        sites = {name: site for _, own in outlets for name, site in own.items()}
        first = outlets[0][0][0]
        with _naming(watch.name):
            call, block = self._context(watch)
        flags = first.of_rows(seen.flags(first.axis))
        tensor = first.channels_last(seen.tensor.detach())
        if not tensor.numel():
            return
        with _naming(watch.name), on_default_stream(tensor.device):
            staged = self._staged.setdefault(call, [])
            if self._pool and any(x.watch is watch and x.expert == seen.expert for x in staged):
                raise InputError("it runs more than once in a forward, so it cannot be pooled")
            location = seen.locate(first.axis).mapped(first.of_rows)
            per_position = by_position(call, block.targets, location, self._pool)
            entries = block.along(location.shape if per_position else location.shape[:1])
            rows, index, faults = self._rows(tensor, flags, location, per_position)
            own = {
                name: self._coder.features(name, rows[:, site.start : site.stop], not self._pool)
                for name, site in sites.items()
            }
            finite = tuple(map(finite_rows, own.values()))
            figures = index, finite, tuple(to_device(x, rows.device) for x in faults.values())
            staged.append(_Staged(watch, seen.expert, sites, own, entries, list(faults), figures))

    def _context(self, watch: Watch[Sites]) -> tuple[Call, _Block]:
        if self.positions.generating:
            raise InputError("generate cannot be probed; run the model on the finished text")
        if (block := self._current.block) is None:
            raise InputError("this forward has no targets; run it within probes.targets(...)")
        if (call := self.positions.call) is None:
            raise InputError(
                "it ran outside the model's forward, so its targets are unknown; call the model, "
                "or probe the part that you call"
            )
        if id(watch) in block.served:
            raise InputError("these targets have served one forward; give each forward its own")
        return call, block

    def _rows(
        self, tensor: Tensor, flags: Tensor | None, location: Location, per_position: bool
    ) -> tuple[Tensor, Tensor, Faults]:
        """Rows, and each one's entry among the targets, which is negative if it does not count."""
        device, batch = tensor.device, location.shape[0]
        index = location.places if per_position else location.samples
        assert index is not None
        keep = torch.ones((), dtype=torch.bool, device=device) if flags is None else flags
        shape = torch.broadcast_shapes(tensor.shape[:-1], keep.shape, index.shape)
        tensor, keep, index = (
            tensor.expand(*shape, -1),
            keep.expand(shape),
            to_device(index, device),
        )
        faults = {_ASTRAY: (keep & (index == GAP if per_position else index < 0)).any()}
        if self._pool:
            rows, counts = pooled(tensor, keep, location, self._pool)
            faults |= pooling_faults(location)
            faults |= {} if self._pool == "mean" else {_TIED.format(self._pool): (counts > 1).any()}
            return rows, torch.arange(batch, device=device).where(counts > 0, -1), faults
        index = index.where(keep, -1).flatten()
        if not per_position:
            counts = index.new_zeros(batch + 1).index_add_(0, index + 1, torch.ones_like(index))
            faults[_UNPOOLED] = (counts[1:] > 1).any()
        return tensor.reshape(len(index), -1), index, faults

    def _finish(self, call: Call) -> None:
        if not (staged := self._staged.pop(call, None)):
            return
        block, readings = self._current.block, dict[int, Figures]()
        assert block is not None
        with isolated():
            for device in {each.device for each in staged}:
                with on_default_stream(device):
                    own = [each for each in staged if each.device == device]
                    figures = to_host(tuple(each.figures for each in own))
                    readings |= dict(zip(map(id, own), figures, strict=True))
            forward: list[Examples] = []
            for each in staged:
                with _naming(each.watch.name):
                    forward += each.examples(readings[id(each)])
            self._sink(forward)
        block.served |= {id(each.watch) for each in staged}


_ASTRAY = "some of its rows could not be matched with the input, so their targets are unknown"
_TIED = "several of its rows are a sample's {}, as in a map or with heads; use pool='mean'"
_UNPOOLED = (
    "it has several rows for each sample, and there is one target for each; pass pool='mean', "
    "'first' or 'last', or give a target for each position"
)


class _Current(threading.local):
    block: _Block | None = None


@dataclass
class _Block:
    """One `with` block of targets."""

    targets: ForwardTargets
    served: set[int] = field(default_factory=set)  # the watches that have had them
    _read: dict[tuple[int, ...], Entries] = field(default_factory=dict)

    def along(self, shape: tuple[int, ...]) -> Entries:
        if shape not in self._read:
            self._read[shape] = self.targets.along(shape)
        return self._read[shape]


Figures = tuple[Tensor, tuple[Tensor, ...], tuple[Tensor, ...]]


@dataclass
class _Staged:
    """One run of a layer, whose rows have not yet been chosen."""

    watch: Watch[Sites]
    expert: int | None
    sites: Sites
    rows: dict[str, Tensor]
    entries: Entries
    faults: list[str]
    figures: (
        Figures  # each row's entry, which rows are finite in each stream, and which faults hold
    )

    @property
    def device(self) -> torch.device:
        return self.figures[0].device

    def examples(self, figures: Figures) -> Iterator[Examples]:
        """Given its figures on the host."""
        index, finite, faults = figures
        if found := [fault for fault, holds in zip(self.faults, faults, strict=True) if holds]:
            raise InputError(found[0])
        counted = self.entries.counted(index)
        for (name, site), usable in zip(self.sites.items(), finite, strict=True):
            rows, chosen = self.rows.pop(name), (counted & usable).nonzero()[:, 0]
            if len(chosen) < len(rows):
                with on_default_stream(rows.device):
                    rows = rows.index_select(0, to_device(chosen, rows.device))
            targets, weights = self.entries.at(index[chosen])
            yield Examples(name, site, rows, targets, weights, int(counted.sum()) - len(chosen))


class _Coder:
    """Keeps each subspace where the rows are, so that no hook has to copy it there."""

    def __init__(self, subspaces: Subspaces | None) -> None:
        self._subspaces = subspaces
        self._placed: dict[tuple[str, torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}

    def features(self, name: str, rows: Tensor, borrowed: bool) -> Tensor:
        """The model may yet change `borrowed` rows in place."""
        if self._subspaces is not None and name not in self._subspaces:
            raise InputError(
                f"subspace= has {listed(list(self._subspaces)) or 'nothing'}, and none for "
                f"{name!r}; map that to None to probe all its channels"
            )
        if (subspace := self._subspaces and self._subspaces[name]) is None:
            return rows.clone(memory_format=torch.contiguous_format) if borrowed else rows
        assert isinstance(subspace, Subspace)
        if subspace.width != rows.shape[1]:
            raise InputError(
                f"{name!r} has width {rows.shape[1]}, and its subspace {subspace.width}"
            )
        if (key := (name, rows.device, dtype := working_type(rows.dtype))) not in self._placed:
            mean, basis = (
                to_device(x.to(dtype), rows.device) for x in (subspace.mean, subspace.components)
            )
            self._placed[key] = mean, basis
        return centred_codes(rows, *self._placed[key])


@contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{layer!r}: {error}") from None
