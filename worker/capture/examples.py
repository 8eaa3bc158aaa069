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
Nor does one whose targets are all −100, since those show neither the task nor its outputs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from eigenstream.core.checks import one_of
from eigenstream.core.errors import InputError
from eigenstream.core.heads.batches import surely_finite
from eigenstream.core.heads.targets import Targets
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.transfers import on_default_stream, to_device, to_host
from eigenstream.worker.capture.codes import Coder, Subspaces
from eigenstream.worker.capture.layers import ActivationSite, Layer
from eigenstream.worker.capture.packing import Unmasked
from eigenstream.worker.capture.pairing import by_position, paired
from eigenstream.worker.capture.places import Sighting
from eigenstream.worker.capture.pooling import POOLS
from eigenstream.worker.capture.positions.call import Call
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.targets import LARGEST, Entries, ForwardTargets
from eigenstream.worker.capture.watcher import BaseWatcher, Outlets, Sites, Watch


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
        self._sink, self._pool, self._coder = sink, pool, Coder(subspaces)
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
            location = seen.locate(first.axis).mapped(first.of_rows)
            per_position = by_position(call, block.targets, location, self._pool)
            again = any(each.watch is watch and each.expert == seen.expert for each in staged)
            if again and not per_position:
                raise InputError("it runs more than once in a forward, so no one row is a sample's")
            entries = block.along(location.shape if per_position else location.shape[:1])
            rows, index, faults = paired(tensor, flags, location, per_position, self._pool)
            if rows.dtype == torch.float64:
                huge = rows.nan_to_num(0, 0, 0).abs() > LARGEST
                faults[f"it has a value beyond {LARGEST}"] = (huge.any(1) & (index >= 0)).any()
            own = {
                name: self._coder.features(name, rows[:, site.start : site.stop])
                for name, site in sites.items()
            }
            finite = tuple(map(surely_finite, own.values()))
            figures = index, finite, tuple(faults.values())
            unmasked = Unmasked.of(call, location, tensor.shape[:-1], per_position)
            staged.append(
                _Staged(watch, seen.expert, sites, own, entries, list(faults), figures, unmasked)
            )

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
                    forward += each.examples(call, readings[id(each)])
            if any(each.entries.present.any() for each in staged):
                self._sink(forward)
        block.served |= {id(each.watch) for each in staged}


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


# Each row's entry among the targets, which rows are finite in each stream, and which faults hold.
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
    figures: Figures
    unmasked: Unmasked | None

    @property
    def device(self) -> torch.device:
        return self.figures[0].device

    def examples(self, call: Call, figures: Figures) -> Iterator[Examples]:
        """Given its figures on the host."""
        index, finite, faults = figures
        counted = self.entries.counted(index)
        if self.unmasked:
            self.unmasked.check(call, index[counted])
        if found := [fault for fault, holds in zip(self.faults, faults, strict=True) if holds]:
            raise InputError(found[0])
        for (name, site), usable in zip(self.sites.items(), finite, strict=True):
            rows, chosen = self.rows.pop(name), (counted & usable).nonzero()[:, 0]
            if len(chosen) < len(rows):
                with on_default_stream(rows.device):
                    rows = rows.index_select(0, to_device(chosen, rows.device))
            targets, weights = self.entries.at(index[chosen], rows.dtype)
            yield Examples(name, site, rows, targets, weights, int(counted.sum()) - len(chosen))


@contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{layer!r}: {error}") from None
