"""`attach`: the subspaces of a live model's layers."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from eigenstream.core.errors import IncompleteError, InputError
from eigenstream.core.heads.memory import Memory
from eigenstream.core.linalg.precision import precise
from eigenstream.core.subspace.result import solve
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.core.subspace.summary import Summary, pool_within
from eigenstream.peers import RankGroup
from eigenstream.proto.caches import Cache
from eigenstream.proto.streams import StreamSpec
from eigenstream.session import Session
from eigenstream.store.results import Result
from eigenstream.worker.capture.layers import ActivationSite, Layer, matches
from eigenstream.worker.capture.watcher import RowSink, Watcher
from eigenstream.worker.client.stream import SubspaceFeed
from eigenstream.worker.client.uplink import Pace

_PACE = Pace(0.05, 20)
_CPU = torch.device("cpu")
Held = dict[str, tuple[StreamSpec, Summary]]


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
        self._rank, self._timeout = rank, timeout
        self._peers = RankGroup(pool_ranks, timeout)
        if half_life and server is None:  # the ranks' clocks run side by side
            half_life /= self._peers.place[1]
        self._template = SubspaceSettings(
            1, 1, None, method, center, half_life=half_life, max_age=max_age
        )
        self._feeds: dict[str, SubspaceFeed] = {}
        self._session = Session(server, job, _PACE, worker) if server else None
        self._watcher = Watcher(model, chosen, self._open, skip_first, mask)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(flush=kind is None)

    def close(self, *, flush: bool = True) -> None:
        self._watcher.close()
        if self._session:
            self._session.close(flush=flush)

    @contextmanager
    def masked(self, mask: Tensor) -> Iterator[None]:
        """Within the block, count only the positions where `mask` is not zero."""
        before, self._watcher.masks.own = self._watcher.masks.own, mask
        try:
            yield
        finally:
            self._watcher.masks.own = before

    @property
    def counts(self) -> dict[str, int]:
        """This worker's rows so far, by stream."""
        return {name: feed.condenser.count for name, feed in self._feeds.items()}

    @property
    def dropped(self) -> dict[str, int]:
        """The non-finite rows that it has left out, by stream."""
        return {name: feed.dropped for name, feed in self._feeds.items()}

    def result(self) -> Result:
        """The subspaces of all rows so far: the whole job's, or else every rank's."""
        if (session := self._session) is None:
            result = self._peers.agree(self._held, _solved)
        else:
            flush, export = session.flush, session.export
            result = self._peers.agree(
                lambda: flush(self._timeout), lambda _: export(self._timeout)
            )
        self._watcher.check_all_ran(ActivationSite(**layer) for layer in result.layers.values())
        return result

    def state_dict(self) -> dict[str, Any]:
        """This rank's rows, as tensors and plain values. Each rank saves and loads its own."""
        streams = {
            name: {"settings": asdict(spec.settings), "layer": spec.layer, "summary": vars(summary)}
            for name, (spec, summary) in self._held().items()
        }
        worker = self._session.uplink.slot if self._session else None
        return {"format": 1, "rank": _rank(self._peers), "worker": worker, "streams": streams}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. Call it before the model runs."""
        if self._feeds:
            raise InputError(
                "load_state_dict comes before the model runs, or its rows would be lost"
            )
        if state["rank"] != (rank := _rank(self._peers)):
            raise InputError(
                f"rank {rank} was given rank {state['rank']}'s state, whose rows would count twice"
            )
        feeds = []
        for name, saved in state["streams"].items():
            feeds.append(
                SubspaceFeed(
                    StreamSpec(name, SubspaceSettings(**saved["settings"]), saved["layer"])
                )
            )
            feeds[-1].restore(Cache(Memory(Summary(**saved["summary"]).to(_CPU))))
        if self._session and state["worker"]:
            self._session.uplink.slot = state["worker"]
        for feed in feeds:
            self._add(feed)

    def _open(self, name: str, place: ActivationSite, layer: Layer, dtype: torch.dtype) -> RowSink:
        width, float64 = place.stop - place.start, dtype == torch.float64
        try:
            settings = replace(
                self._template, width=width, rank=self._rank_of(place, layer), float64=float64
            )
        except InputError as error:
            raise type(error)(f"{name!r}: {error}") from None
        spec = StreamSpec(name, settings, place.describe())
        if name not in self._feeds:
            self._add(SubspaceFeed(spec))
        elif self._feeds[name].spec != spec:
            raise InputError(f"the loaded state has other settings for {name!r}")
        return self._feeds[name].absorb

    def _add(self, feed: SubspaceFeed) -> None:
        if self._session:
            self._session.add(feed)
        self._feeds[feed.spec.name] = feed

    def _rank_of(self, place: ActivationSite, layer: Layer) -> int:
        rank = self._rank if layer.rank is None else layer.rank
        if isinstance(rank, Mapping):
            fitting = (
                k for glob, k in rank.items() if matches(glob, place.module, self._watcher.modules)
            )
            rank = next(fitting, None)
        if rank is None:
            raise InputError("no glob in rank= matches it")
        return rank

    def _held(self) -> Held:
        return {
            name: (feed.spec, feed.condenser.summary().to(_CPU))
            for name, feed in self._feeds.items()
        }


attach = Tap


def _rank(peers: RankGroup) -> int:
    return peers.place[0] or int(os.environ.get("RANK", 0))


@precise()
def _solved(ranks: list[Held]) -> Result:
    specs = {name: spec for held in ranks for name, (spec, _) in held.items()}
    subspaces = {}
    for name, spec in specs.items():
        found = [held[name] for held in ranks if name in held]
        if any(other != spec for other, _ in found):
            raise InputError(f"the ranks disagree on the width or the settings of {name!r}")
        if not any(summary.count for _, summary in found):
            raise IncompleteError(f"{name!r} has no rows: all were masked or not finite")
        settings = spec.subspace_settings
        subspaces[name] = solve(
            pool_within([summary for _, summary in found], 8 * settings.size), settings
        )
    return Result(subspaces, {name: spec.layer for name, spec in specs.items()})
