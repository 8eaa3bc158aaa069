"""The coordinator for a live worker of a job on a server."""

import logging
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from eigenstream.core.errors import EigenstreamError, InputError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import check_name
from eigenstream.runtime.coordinator import Coordinator, Start
from eigenstream.runtime.ranks import RankGroup
from eigenstream.store.results import Result
from eigenstream.worker.client.scoring import publish_scores
from eigenstream.worker.client.slot import SlotClient
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import Pace, Uplink, retrying

log = logging.getLogger("eigenstream")


class ServerCoordinator(Coordinator):
    """Pushes and pulls in the background. The server may start after the worker does."""

    def __init__(
        self, ranks: RankGroup, server: str, job: str | None, pace: Pace, worker: str | None = None
    ) -> None:
        from eigenstream.worker.client.remote import Remote

        super().__init__(ranks)
        if job is None:  # a default name would pool this run with every earlier one
            raise InputError("server= needs job=, a name that this run's workers share")
        self.worker = worker or f"{socket.gethostname()[:60]}-{secrets.token_hex(4)}"
        check_name("job", job)
        check_name("worker", self.worker)
        self._link, self._given = Remote(server), dict[str, Any]()
        opening = pb.OpenRequest(protocol=PROTOCOL, job=job)
        self._uplink = Uplink(SlotClient(self._link, opening, self.worker), pace)
        weakref.finalize(self, _hang_up, self._uplink, self._link.close, os.getpid())

    def __getstate__(self) -> NoReturn:
        raise TypeError("a worker with a server cannot be copied; save its state_dict")

    def add(self, stream: WorkerStream) -> None:
        check_name("stream", stream.spec.name)
        super().add(stream)
        self._uplink.client.name = self.worker or ""  # a loaded state may have brought its own
        self._uplink.add(stream)
        self._uplink.start()

    def latest(self, name: str, *, hold: bool = False, start: Start = None) -> Any:
        def newer(holds: list[bool]) -> Any:
            if any(holds) or (live := self.streams[name].live) is self._given.get(name):
                return None
            self._given[name] = live
            return live

        return self.ranks.agree(lambda: hold, newer)

    def result(self) -> Result:
        self.ranks.agree(self._flush, lambda _: None)  # so that each rank scores the head of all
        return self.ranks.agree(lambda: self._score(self.timeout), self._export)

    def catch_up(self) -> None:
        self.ranks.agree(
            self._flush, self._export
        )  # has the server step on all that it holds, or say why it cannot
        self._flush()

    def close(self, *, flush: bool = True) -> None:
        self._uplink.close()
        try:
            if flush and self.streams and self._uplink.error is None:
                self._score(patience=0)
                self._uplink.mark(pb.Progress(collected=True))
                self._uplink.flush(patience=0)
        except EigenstreamError as error:
            log.warning("the last rows did not reach the server: %s", error)

    def _flush(self) -> None:
        if self.streams:
            self._uplink.flush(self.timeout)

    def _score(self, patience: float) -> None:
        """For the heads whose result is all that is wanted of them."""
        unfollowed = [stream for stream in self.streams.values() if not stream.pulls]
        if publish_scores(unfollowed, partial(self._uplink.flush, patience, wait=True)):
            self._uplink.remark()
            self._uplink.flush(patience)

    def _export(self, _: object) -> Result:
        request = pb.ExportRequest(protocol=PROTOCOL, job=self._uplink.client.job)
        return Result.from_bytes(retrying(lambda: self._link.export(request), self.timeout).result)


def _hang_up(uplink: Uplink, close: Callable[[], None], pid: int) -> None:
    if os.getpid() == pid:  # a forked child has no use for the channel, and must not touch it
        uplink.close()
        close()
        uplink.join()
