"""The coordinator for a live worker of a job on one server or several."""

import logging
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from eigenstream.core.errors import EigenstreamError, InputError
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.trail import Trail
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import check_name
from eigenstream.runtime.coordinator import Coordinator, Start
from eigenstream.runtime.ranks import RankGroup
from eigenstream.store.results import Result
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import Pace

log = logging.getLogger("eigenstream")
# This process's open workers, by servers, job and a stream that no layer's name sets apart.
_feeders: "weakref.WeakValueDictionary[tuple[str, ...], ServerCoordinator]"
_feeders = weakref.WeakValueDictionary()


class ServerCoordinator(Coordinator):
    """Pushes and pulls in the background. A server may start after the worker does."""

    def __init__(
        self, ranks: RankGroup, server: str, job: str | None, pace: Pace, worker: str | None = None
    ) -> None:
        from eigenstream.worker.client.uplinks import Uplinks  # which imports gRPC

        super().__init__(ranks)
        if job is None:  # a default name would pool this run with every earlier one
            raise InputError("server= needs job=, a name that this run's workers share")
        self.identity.name = worker or f"{socket.gethostname()[:60]}-{secrets.token_hex(4)}"
        self.identity.chosen, self.identity.streams = worker, self.streams
        check_name("job", job)
        check_name("worker", self.identity.name)
        self._place, opening = (server, job), pb.OpenRequest(protocol=PROTOCOL, job=job)
        self._uplinks, self._given = Uplinks(server, opening, self.identity, pace), dict[str, Any]()
        weakref.finalize(self, _hang_up, self._uplinks.hang_up, os.getpid())

    def __getstate__(self) -> NoReturn:
        raise TypeError("a worker with a server cannot be copied; save its state_dict")

    def add(self, stream: WorkerStream) -> None:
        check_name("stream", stream.spec.name)
        self._check_alone(stream)
        super().add(stream)
        if not stream.restored:
            stream.trail = Trail()
        self._uplinks.add(stream)

    def latest(self, name: str, *, hold: bool = False, start: Start = None) -> Any:
        def newer(holds: list[bool]) -> Any:
            if any(holds) or (live := self.streams[name].live) is self._given.get(name):
                return None
            self._given[name] = live
            return live

        return self.ranks.agree(lambda: hold, newer)

    def result(self) -> Result:
        """Each rank scores the heads of all ranks' rows, so for heads the ranks meet twice."""
        settings = (stream.spec.method.settings for stream in self.streams.values())
        twice = self.ranks.place[1] > 1 and any(isinstance(s, HeadSettings) for s in settings)

        def push(*, scored: bool) -> tuple[bool, set[str]]:
            (self._uplinks.score if scored else self._uplinks.flush)(self.timeout)
            return scored, self._uplinks.names

        def export(pushed: list[tuple[bool, set[str]]]) -> Result | None:
            askers = {name for _, names in pushed for name in names}
            ready = all(scored for scored, _ in pushed)
            return self._uplinks.export(self.timeout, askers) if ready else None

        result = self.ranks.agree(partial(push, scored=not twice), export)
        while result is None:
            result = self.ranks.agree(partial(push, scored=True), export)
        return result

    def catch_up(self) -> None:
        flush = partial(self._uplinks.flush, self.timeout)
        self.ranks.agree(flush, lambda _: self._uplinks.step(self.timeout))
        flush()

    def close(self, *, flush: bool = True) -> None:
        self._uplinks.stop()
        for key in [key for key, feeder in _feeders.items() if feeder is self]:
            del _feeders[key]
        try:
            if flush:
                self._uplinks.leave(patience=0)
        except EigenstreamError as error:
            log.warning("the last rows did not reach the server: %s", error)

    def _check_alone(self, stream: WorkerStream) -> None:
        """Two layers of one model would be pooled, unless their user has named them apart."""
        name = stream.spec.name
        if not stream.spec.layer and _feeders.setdefault((*self._place, name), self) is not self:
            log.warning(
                "two layers of this process feed stream %r of job %r, so their rows are pooled; "
                "unless they are replicas, give each a stream= of its own",
                *(name, self._place[1]),
            )


def _hang_up(hang_up: Callable[[], None], pid: int) -> None:
    if os.getpid() == pid:  # a forked child has no use for the channels, and must not touch them
        hang_up()
