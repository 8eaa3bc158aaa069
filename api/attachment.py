"""What `attach` and `probe` share: hooks on a live model, and the streams that they feed."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

from torch import Tensor

from eigenstream.core.devices import CPU, moved
from eigenstream.core.errors import InputError
from eigenstream.core.method import Contribution, Method
from eigenstream.core.trail import Trail
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.model_marks import first_difference
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.coordinator import Coordinator
from eigenstream.runtime.local import GroupCoordinator
from eigenstream.runtime.ranks import RankGroup
from eigenstream.runtime.server import ServerCoordinator
from eigenstream.store.results import Result
from eigenstream.store.states import (
    read_lineage,
    read_model_mark,
    read_state,
    with_lineage,
    write_state,
)
from eigenstream.worker.capture.layers import ActivationSite, Layer
from eigenstream.worker.capture.watcher import BaseWatcher
from eigenstream.worker.capture.weights import WatchedWeights
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import WATCHFUL

log = logging.getLogger("eigenstream")
Layers = str | Layer | Sequence[str | Layer]


def layers_of(layers: Layers, on: str) -> list[Layer]:
    given = [layers] if isinstance(layers, str | Layer) else layers
    return [Layer(layer, on) if isinstance(layer, str) else layer for layer in given]


class Attachment(ABC):
    """A subclass makes the watcher, and opens a stream for what it sees."""

    _watcher: BaseWatcher[Any]

    def __init__(
        self,
        ranks: RankGroup,
        server: str | None,
        job: str | None,
        worker: str | None,
        *,
        forgets: bool,
    ) -> None:
        """A job whose streams forget is there to follow a model that changes."""
        self._notice, self._forgets = "", forgets
        self._loaded_model: pb.ModelMark | None = None  # a state's, until the model has run
        self._begin(
            ServerCoordinator(ranks, server, job, WATCHFUL, worker)
            if server
            else GroupCoordinator(ranks, synced=False)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(flush=kind is None)

    def close(self, *, flush: bool = True) -> None:
        self._watcher.close()
        try:
            self._settle()
            self._check_weights()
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
        self._settle()
        return {name: stream.dropped for name, stream in self._streams.items()}

    def result(self) -> Result:
        """The answers for all rows so far: the whole job's, or else every rank's."""
        self._settle()
        self._check_weights()
        result = self._coordinator.result()
        layers = [*result.layers.values(), *(s.spec.layer for s in self._streams.values())]
        unrun = self._watcher.check_all_ran(ActivationSite.of(layer) for layer in layers if layer)
        unfed = (name for name in self._watcher.names if name not in result)
        result.idle = tuple(dict.fromkeys([*result.idle, *unfed, *unrun]))
        notices = result.lacking and f"the result lacks {result.lacking}", self._notice_of(result)
        if (notice := "; ".join(filter(None, notices))) not in ("", self._notice):
            self._notice = notice
            log.warning("%s", notice)
        return result

    def clear(self) -> None:
        """Forget the rows so far, and go on watching."""
        if isinstance(self._coordinator, ServerCoordinator):
            raise InputError("a server keeps a job's rows; attach with a new job= instead")
        self._begin(GroupCoordinator(self._coordinator.ranks, synced=False))
        self._loaded_model = None
        self._watcher.reopen()

    def state_dict(self) -> dict[str, Any]:
        """This rank's rows, as tensors and plain values. Each rank saves and loads its own."""
        identity, streams, digests = self._coordinator.identity, {}, {}
        for name, stream in self._streams.items():
            if whole := (pending := stream.pending).since({}):
                streams[name] = stream.spec.method.settings, stream.spec.layer, whole.statistics
                digests[name] = pending.digest
        self._check_weights()
        state = write_state(self._own_rank(), identity.name, streams)
        return with_lineage(state, identity.run, digests, self._model_mark().SerializeToString())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. Call it before the model runs."""
        if self._streams:
            raise InputError("the rows so far would be lost: load one state, before the model runs")
        saver, worker, saved = read_state(state)
        if saver != (rank := self._own_rank()):
            raise InputError(
                f"rank {rank} was given rank {saver}'s state, whose rows would count twice"
            )
        streams, (run, digests), identity = [], read_lineage(state), self._coordinator.identity
        for name, (settings, layer, statistics) in saved.items():
            streams.append(WorkerStream(StreamSpec(name, self._restored(name, settings), layer)))
            # With no server, nothing is added to a trail, and so none is kept.
            trail = Trail.resumed(digests[name]) if identity.name and name in digests else None
            streams[-1].restore(Contribution(moved(statistics, CPU)), trail)
        self._loaded_model = pb.ModelMark.FromString(read_model_mark(state)) if streams else None
        # An older state's worker has only its name. An empty state has no run to go on with.
        if streams and (run or identity.name):
            identity.name, identity.run = identity.name and (worker or identity.name), run
        for stream in streams:
            self._coordinator.add(stream)

    def _begin(self, coordinator: Coordinator) -> None:
        """Start with no rows."""
        self._coordinator, self._streams = coordinator, coordinator.streams

    def _open_stream(self, spec: StreamSpec) -> WorkerStream:
        """From a hook. The first one takes the model's mark, as its weights are in place by now."""
        identity, loaded = self._coordinator.identity, self._loaded_model
        if not (self._forgets or identity.weights) and (identity.name or loaded):
            weights = self._weights()
            if loaded and not loaded.training and (place := first_difference(loaded, weights.mark)):
                self._refuse_state(place)
            identity.weights, self._loaded_model = weights, None
        return self._coordinator.open(spec)

    def _refuse_state(self, place: str) -> None:
        """With no server, a model that changes is the user's own affair."""
        cause = f"the loaded state has rows from a model with other weights, at or before {place!r}"
        if self._coordinator.identity.name:
            raise InputError(f"{cause}; start with no state, or follow training with half_life=")
        log.warning("%s; they are pooled with this one's", cause)

    def _weights(self) -> WatchedWeights:
        return WatchedWeights(self._watcher.modules, self._watcher.places)

    def _model_mark(self) -> pb.ModelMark:
        """Of the model that the rows so far came from."""
        if self._forgets or not self._streams:
            return pb.ModelMark()
        return self._loaded_model or (self._coordinator.identity.weights or self._weights()).mark

    def _check_weights(self) -> None:
        if weights := self._coordinator.identity.weights:
            weights.look_again()

    def _notice_of(self, result: Result) -> str:
        """What to warn of, if anything."""
        return result.notice

    @abstractmethod
    def _settle(self) -> None:
        """Finish what the hooks have begun."""

    @abstractmethod
    def _restored(self, name: str, settings: object) -> Method[Any, Any, Any]:
        """The method of a stream in a saved state. It refuses one of another kind."""

    def _own_rank(self) -> int:
        return self._coordinator.ranks.place[0] or int(os.environ.get("RANK", 0))
