"""`attach`: the subspaces of a live model's layers."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Real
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
from eigenstream.worker.capture.layers import ActivationSite, Layer
from eigenstream.worker.capture.modules import matches
from eigenstream.worker.capture.selection import Selection
from eigenstream.worker.capture.watcher import RowSink, Sites, Watcher
from eigenstream.worker.client.feeds import Feeds
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import WATCHFUL

log = logging.getLogger("eigenstream")
# One pass cannot know how many components a share will take, so it keeps the whole covariance.
_WIDEST_UNCAPPED = 4096


class Tap:
    """Hooks on a model that learn its layers' subspaces. `attach` is this class.

    The hooks come off after a `with` block, or at `close()`. `result()` works before and after.

    Args:
        layers: Module names or globs, or `Layer`s for heads, fused outputs and other axes.
        rank: One for all, or a rank for each glob. A `Layer`'s own rank comes first. Below 1 it is
            a share of the variance, and takes the fewest components that hold it.
        max_rank: The most that a share may take. Layers wider than 4,096 need it.
        on: "output" or "input", for layers given by name.
        skip_first: Leave out this many tokens at the start of each sequence or packed document.
        skip_tokens: Leave out the tokens with these ids.
        loss_only: Count only the tokens whose `labels` are not −100.
        training_only: Count only forwards in training mode, with gradients on.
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
        rank: float | Mapping[str, float] | None = None,
        *,
        max_rank: int | None = None,
        on: str = "output",
        skip_first: int = 0,
        skip_tokens: Sequence[int] = (),
        loss_only: bool = False,
        training_only: bool = False,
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
        every = [*(rank.values() if isinstance(rank, Mapping) else [rank]), max_rank]
        for each in [*every, *(layer.rank for layer in chosen)]:
            _check_rank(each)
        selection = Selection(skip_first, skip_tokens, loss_only, training_only, mask)
        self._rank, self._max_rank, ranks = rank, max_rank, RankGroup(pool_ranks, timeout)
        self._options = SubspaceOptions(
            1, None, method, center, half_life=half_life, max_age=max_age
        )
        self._coordinator = (
            ServerCoordinator(ranks, server, job, WATCHFUL, worker)
            if server
            else GroupCoordinator(ranks, synced=False)
        )
        self._streams, self._feeds, self._notice = self._coordinator.streams, Feeds(), ""
        self._watcher = Watcher(model, chosen, self._open, selection)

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

    def masked(self, mask: Tensor, sequence: str | None = None) -> AbstractContextManager[None]:
        """Within the block, also leave out the positions where `mask` is zero.

        It is for the sequence that has its shape. In an encoder-decoder, `sequence` can name that
        one: "source" or "target".
        """
        return self._watcher.positions.masked(mask, sequence)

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
        layers = [*result.layers.values(), *(s.spec.layer for s in self._streams.values())]
        unrun = self._watcher.check_all_ran(ActivationSite.of(layer) for layer in layers if layer)
        result.idle = tuple(dict.fromkeys([*result.idle, *unrun]))
        if (notice := result.notice) not in ("", self._notice):
            self._notice = notice
            log.warning("%s", notice)
        return result

    def clear(self) -> None:
        """Forget the rows so far, and go on watching."""
        if isinstance(self._coordinator, ServerCoordinator):
            raise InputError("a server keeps a job's rows; attach with a new job= instead")
        self._coordinator = GroupCoordinator(self._coordinator.ranks, synced=False)
        self._streams, self._feeds = self._coordinator.streams, Feeds()
        self._watcher.reopen()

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
            options = self._options_for(self._rank_of(site, layer), width := site.stop - site.start)
            method = SummaryRule(options.resolve(width, dtype))
        except InputError as error:
            raise type(error)(f"{name!r}: {error}") from None
        return StreamSpec(name, method, site.describe())

    def _options_for(self, rank: float, width: int) -> SubspaceOptions:
        if rank >= 1:
            return replace(self._options, rank=int(rank))
        if self._max_rank is None and width > _WIDEST_UNCAPPED:
            raise InputError(f"at width {width}, a share of the variance needs max_rank=")
        return replace(self._options, rank=int(self._max_rank or width), share=float(rank))

    def _rank_of(self, site: ActivationSite, layer: Layer) -> float:
        rank = self._rank if layer.rank is None else layer.rank
        if isinstance(rank, Mapping):
            modules = self._watcher.modules
            fitting = (k for glob, k in rank.items() if matches(glob, site.module, modules))
            rank = next(fitting, None)
        if rank is None:
            raise InputError("no glob in rank= matches it")
        return rank


def _check_rank(rank: object) -> None:
    usable = isinstance(rank, Real) and (0 < (k := float(rank)) < 1 or (k > 0 and k.is_integer()))
    if rank is not None and not usable:
        raise InputError(f"a rank is a whole number or a share below 1, not {rank!r}")


attach = Tap
