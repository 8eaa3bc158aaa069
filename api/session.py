"""Joining a live worker to a job on a server."""

from __future__ import annotations

import logging
import math
import os
import secrets
import socket
import time
import weakref
from collections.abc import Callable

from torch import Tensor

from eigenstream.core.errors import EigenstreamError, InputError
from eigenstream.core.heads.accumulator import Student
from eigenstream.core.heads.memory import Targets
from eigenstream.core.heads.method import LiveHead
from eigenstream.core.subspace.settings import HeadSettings
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import StreamSpec, check_name
from eigenstream.store.results import Result
from eigenstream.worker.client.stream import Feed
from eigenstream.worker.client.uplink import Pace, Uplink, retrying

log = logging.getLogger("eigenstream")


class Session:
    """A live worker's link to a job. The address is checked now; the server may come up later."""

    def __init__(self, server: str, job: str | None, pace: Pace, worker: str | None = None) -> None:
        from eigenstream.worker.client.remote import Remote

        if job is None:  # a default name would pool this run with every earlier one
            raise InputError("server= needs job=, a name that this run's workers share")
        worker = worker or f"{socket.gethostname()[:60]}-{secrets.token_hex(4)}"
        check_name("job", job)
        check_name("worker", worker)
        self._job, self._link = job, Remote(server)
        self.uplink = Uplink(
            self._link, pb.OpenRequest(protocol=PROTOCOL, job=job), worker, pace, math.inf
        )
        weakref.finalize(self, _hang_up, self.uplink, self._link.close, os.getpid())

    def add(self, feed: Feed) -> None:
        check_name("stream", feed.spec.name)
        first = not self.uplink.feeds
        self.uplink.add(feed)
        if first:
            self.uplink.start()

    def flush(self, timeout: float) -> None:
        if self.uplink.feeds:
            self.uplink.flush(timeout)

    def export(self, timeout: float) -> Result:
        request = pb.ExportRequest(protocol=PROTOCOL, job=self._job)
        return Result.from_bytes(retrying(lambda: self._link.export(request), timeout).result)

    def close(self, *, flush: bool = True) -> None:
        """Stop the background thread, after one try at a last push. `flush` still works after."""
        self.uplink.close()
        try:
            if flush and self.uplink.error is None:
                self.uplink.mark(pb.Progress(collected=True), milestone=True)
                self.flush(0)
        except EigenstreamError as error:
            log.warning("the last rows did not reach the server: %s", error)


class RemoteHead:
    """`LocalHead`'s calls, with the learner on a server."""

    def __init__(self, stream: str, settings: HeadSettings, session: Session) -> None:
        self.student, self.session = Student(settings), session
        self._feed = Feed(StreamSpec(stream, settings), pulls=True)
        self._feed.pulls_basis = True
        self._offered = 0

    def observe(self, features: Tensor, targets: Targets) -> None:
        began, live, before = time.perf_counter(), self.live(fresh=False), self.student
        self.student = before.extended(features, targets, live.iterate if live else None)
        if not self._offered or self.student.outgrown(self._offered):
            self.offer_memory()
        if self.student.gradient and self.student.gradient is not before.gradient:
            self._feed.offer_gradient(self.student.gradient)
        self._feed.seconds += time.perf_counter() - began

    def refresh(self, features: Tensor) -> None:
        self.student.recorder = self.student.recorder.refreshed(features)
        self.offer_memory()

    def offer_memory(self) -> None:
        self.student.recorder = recorder = self.student.recorder.aged(self._feed.take_age())
        self._feed.offer_memory(recorder)
        self._offered = recorder.count
        if not self.session.uplink.feeds:
            self.session.add(self._feed)

    def catch_up(self, timeout: float) -> None:
        self.offer_memory()
        self.session.flush(timeout)
        self.session.export(timeout)  # has the server solve for everything that it holds
        self.session.flush(timeout)

    def live(self, *, fresh: bool) -> LiveHead | None:
        return live if isinstance(live := self._feed.live, LiveHead) else None


def _hang_up(uplink: Uplink, close: Callable[[], None], pid: int) -> None:
    if os.getpid() == pid:  # a forked child has no use for the channel, and must not touch it
        uplink.close()
        close()
        uplink.join()
