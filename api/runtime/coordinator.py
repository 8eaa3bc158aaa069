"""`Coordinator`: what the Python interfaces need of the place where workers' rows are pooled."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.ranks import RankGroup
from eigenstream.store.results import Result
from eigenstream.worker.client.live import Identity
from eigenstream.worker.client.stream import WorkerStream

Start = Callable[[], Any] | None


class Coordinator(ABC):
    """Pools what its streams publish with what other workers' do, by the streams' own `Method`.

    With several ranks, `latest` and `result` are collective calls, and all get the same answer.
    """

    def __init__(self, ranks: RankGroup) -> None:
        self.ranks, self.timeout = ranks, ranks.timeout  # seconds to wait for a server
        self.streams: dict[str, WorkerStream] = {}
        self.identity = Identity()

    def open(self, spec: StreamSpec) -> WorkerStream:
        """A new stream, or the one of that name that was restored."""
        if spec.name not in self.streams:
            self.add(WorkerStream(spec))
        held = (stream := self.streams[spec.name]).spec
        if held.method != spec.method or held.layer != spec.layer_beside(held):
            raise InputError(f"the loaded state has other settings for {spec.name!r}")
        stream.spec = replace(held, layer=spec.layer)
        return stream

    def add(self, stream: WorkerStream) -> None:
        self.streams[stream.spec.name] = stream

    @abstractmethod
    def latest(self, name: str, *, hold: bool = False, start: Start = None) -> Any:
        """A stream's live model if it has moved since the last call, or else None.

        If any rank says to `hold`, none gets it. A step that is taken for this call begins at the
        model that `start` gives, if there is a `start`. It never waits for a server.
        """

    @abstractmethod
    def result(self) -> Result:
        """The answers for all that has been published."""

    @abstractmethod
    def catch_up(self) -> None:
        """Wait until `latest` would include all that has been published."""

    @abstractmethod
    def close(self, *, flush: bool = True) -> None:
        """Stop any work in the background. `result` still works."""
