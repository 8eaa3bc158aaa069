"""`attach`: the subspaces of a live model's layers."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from eigenstream.core.devices import CPU, moved
from eigenstream.core.errors import InputError
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.local import GroupCoordinator
from eigenstream.runtime.ranks import RankGroup
from eigenstream.runtime.server import ServerCoordinator
from eigenstream.store.results import Result
from eigenstream.store.states import read_state, write_state
from eigenstream.worker.capture.layers import ActivationSite, Layer, matches
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.watcher import RowSink, Sites, Watcher
from eigenstream.worker.client.feeds import Feeds
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import WATCHFUL


class Tap:
    """Hooks on a model that learn its layers' subspaces. `attach` is this class.

    The hooks come off after a `with` block, or at `close()`. `result()` works before and after.

    Args:
        layers: Module names or globs, or `Layer`s for heads, fused outputs and other axes.
        rank: One for all, or a rank for each glob. A `Layer`'s own rank comes first.
        on: "output" or "input", for layers given by name.
        skip_first: Leave out this many tokens at the start of each sequence.
        mask: The model's argument that marks padding, or None to count every position.
        half_life: The rows after which a row counts half. None counts all alike for ever.
        max_age: With a server, the rows after which a silent worker stops counting.
        server: HOST:PORT. Without one, everything stays in this process.
        job: The name that this run's workers share on the server.
        worker: This worker's name there. By default it is new, or the one in a loaded state.
        pool_ranks: Whether `result()` is a collective call over all ranks, where there are any.
        timeout: Seconds that `result()` waits for the server or the other ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: str | Layer | Sequence[str | Layer],
        rank: int | Mapping[str, int] | None = None,
        *,
        on: str = "output",
        skip_first: int = 0,
        mask: str | None = "attention_mask",
        center: bool = True,
        method: str = "auto",
        half_life: float | None = None,
        max_age: float | None = None,
        server: str | None = None,
        job: str | None = None,
        worker: str | None = None,
        pool_ranks: bool = True,
        timeout: float = 180.0,
    ) -> None:
        given = [layers] if isinstance(layers, str | Layer) else layers
        chosen = [Layer(layer, on) if isinstance(layer, str) else layer for layer in given]
        if rank is None and any(layer.rank is None for layer in chosen):
            raise InputError("attach needs rank=, or a rank in every Layer")
        self._rank, ranks = rank, RankGroup(pool_ranks, timeout)
        self._options = SubspaceOptions(
            1, None, method, center, half_life=half_life, max_age=max_age
        )
        self._coordinator = (
            ServerCoordinator(ranks, server, job, WATCHFUL, worker)
            if server
            else GroupCoordinator(ranks, synced=False)
        )
        self._streams, self._feeds = self._coordinator.streams, Feeds()
        self._watcher = Watcher(model, chosen, self._open, Selection(skip_first, mask=mask))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(flush=kind is None)

    def close(self, *, flush: bool = True) -> None:
        self._watcher.close()
        try:
            self._feeds.settle()
        finally:
            self._coordinator.close(flush=flush)

    def masked(self, mask: Tensor) -> AbstractContextManager[None]:
        """Within the block, count only the positions where `mask` is not zero."""
        return self._watcher.masks.replaced(mask)

    @property
    def counts(self) -> dict[str, int]:
        """This worker's rows so far, by stream."""
        return {name: stream.pending.count for name, stream in self._streams.items()}

    @property
    def dropped(self) -> dict[str, int]:
        """The non-finite rows that it has left out, by stream."""
        self._feeds.settle()
        return {name: stream.dropped for name, stream in self._streams.items()}

    def result(self) -> Result:
        """The subspaces of all rows so far: the whole job's, or else every rank's."""
        self._feeds.settle()
        result = self._coordinator.result()
        self._watcher.check_all_ran(ActivationSite.of(layer) for layer in result.layers.values())
        return result

    def state_dict(self) -> dict[str, Any]:
        """This rank's rows, as tensors and plain values. Each rank saves and loads its own."""
        streams = {
            name: (stream.spec.method.settings, stream.spec.layer, whole.statistics)
            for name, stream in self._streams.items()
            if (whole := stream.pending.since({}))
        }
        return write_state(self._own_rank(), self._coordinator.worker, streams)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. Call it before the model runs."""
        if self._streams:
            raise InputError("this tap's rows would be lost: load one state, before the model runs")
        saver, worker, saved = read_state(state)
        if saver != (rank := self._own_rank()):
            raise InputError(
                f"rank {rank} was given rank {saver}'s state, whose rows would count twice"
            )
        if self._coordinator.worker and worker:
            self._coordinator.worker = worker
        streams = []
        for name, (settings, layer, summary) in saved.items():
            streams.append(WorkerStream(StreamSpec(name, SummaryRule(settings), layer)))
            streams[-1].restore(Contribution(moved(summary, CPU)))
        for stream in streams:
            self._coordinator.add(stream)

    def _own_rank(self) -> int:
        return self._coordinator.ranks.place[0] or int(os.environ.get("RANK", 0))

    def _open(self, sites: Sites, layer: Layer, dtype: torch.dtype) -> RowSink:
        specs = [self._spec(name, site, layer, dtype) for name, site in sites.items()]
        return self._feeds.sink([self._coordinator.open(spec) for spec in specs])

    def _spec(
        self, name: str, site: ActivationSite, layer: Layer, dtype: torch.dtype
    ) -> StreamSpec:
        try:
            options = replace(self._options, rank=self._rank_of(site, layer))
            method = SummaryRule(options.resolve(site.stop - site.start, dtype))
        except InputError as error:
            raise type(error)(f"{name!r}: {error}") from None
        return StreamSpec(name, method, site.describe())

    def _rank_of(self, site: ActivationSite, layer: Layer) -> int:
        rank = self._rank if layer.rank is None else layer.rank
        if isinstance(rank, Mapping):
            modules = self._watcher.modules
            fitting = (k for glob, k in rank.items() if matches(glob, site.module, modules))
            rank = next(fitting, None)
        if rank is None:
            raise InputError("no glob in rank= matches it")
        return rank


attach = Tap
