"""One slot's connection: a background thread that pushes the newest summaries and pulls models."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from eigenstream.core.errors import NotFoundError, UnavailableError
from eigenstream.core.heads.method import LiveHead
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.caches import write_cache
from eigenstream.proto.link import PROTOCOL, Link
from eigenstream.proto.models import read_model
from eigenstream.worker.client.stream import Feed, Offer

T = TypeVar("T")
log = logging.getLogger("eigenstream")

PATIENCE = 180.0  # seconds without the server before a fit gives up
HEARTBEAT = 1.0
_LONGEST_BACKOFF = 2.0


@dataclass(frozen=True)
class Pace:
    """After a push the thread rests `least` seconds, or `factor` times what the push took."""

    least: float
    factor: float


STEADY = Pace(1.0, 20)  # for a result at the end, where a push only bounds what a crash can lose
BRISK = Pace(0.005, 3)  # for a model that is in use while it learns


def retrying(call: Callable[[], T], patience: float, stop: threading.Event | None = None) -> T:
    """Call until the server is available, with capped backoff, for at most `patience` seconds."""
    stop, pause, deadline = stop or threading.Event(), 0.05, math.inf
    while True:
        try:
            return call()
        except UnavailableError:
            deadline = min(deadline, time.monotonic() + patience)
            if time.monotonic() >= deadline or stop.wait(
                pause * random.SystemRandom().uniform(0.5, 1)
            ):
                raise
            pause = min(2 * pause, _LONGEST_BACKOFF)


class Uplink:
    """Only `flush` ever makes the caller wait for the network."""

    def __init__(
        self, link: Link, opening: pb.OpenRequest, slot: str, pace: Pace, patience: float
    ) -> None:
        self.slot = slot
        self.feeds: Mapping[str, Feed] = {}
        self.error: Exception | None = None  # what ended the background thread
        self.phase: pb.Phase = pb.PHASE_UNSPECIFIED
        self.trouble = self.draft_id = ""
        self.draft = b""
        self.progress = pb.Progress()
        self._link, self._opening, self._pace, self._patience = link, opening, pace, patience
        self._marked: Mapping[str, Offer] | None = None
        self._milestone = False  # whether the server must confirm that the slot is on disk
        self._opened: frozenset[str] = frozenset()
        self._epoch = self._sequence = self._base = 0
        self._sent: dict[str, Mapping[str, int]] = {}
        self._sent_progress = pb.Progress()
        self._counts: dict[str, int] = {}
        self._others: dict[str, int] = {}
        self._report, self._lost, self._warned = pb.Report(), False, False
        self._turn, self._marking = threading.Lock(), threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="eigenstream-uplink", daemon=True)

    def add(self, feed: Feed) -> None:
        self.feeds = {**self.feeds, feed.spec.name: feed}

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def claim(self) -> pb.ClaimReply:
        """Take the slot over, and return what it holds."""
        return retrying(self._claim, self._patience)

    def mark(self, progress: pb.Progress, *, milestone: bool = False) -> None:
        """Tie what the feeds now offer to a place in the data. Only marked offers are pushed."""
        self.check()
        with self._marking:
            self._marked = {name: feed.offer for name, feed in self.feeds.items()}
            self.progress = progress
            self._milestone |= milestone

    def flush(self, patience: float | None = None) -> None:
        """Return once the server holds everything offered so far, and has answered."""
        self.check()
        retrying(self._exchange, self._patience if patience is None else patience)

    def _run(self) -> None:
        push_at = 0.0
        try:
            pause = min(self._pace.least, HEARTBEAT)
            while not self._stop.wait(pause):
                due = time.monotonic() >= push_at
                seconds = retrying(lambda: self._exchange(pushing=due), self._patience, self._stop)  # noqa: B023
                if seconds:
                    pause = max(self._pace.least, self._pace.factor * seconds)
                    push_at = time.monotonic() + pause
                # With nothing to push, calls thin out to a heartbeat.
                pause = min(pause if seconds else 1.5 * pause, HEARTBEAT)
        except Exception as error:
            if not self._stop.is_set():
                self.error = error
                if self._patience == math.inf:
                    log.warning("no longer pushing to job %r: %s", self._opening.job, error)

    def _exchange(self, *, pushing: bool = True) -> float:
        """One push and pull. Returns the seconds that it took, or 0 if there was nothing new."""
        with self._turn:
            try:
                seconds = self._converse(pushing)
            except UnavailableError as error:
                if self._patience == math.inf and not self._warned and not self._stop.is_set():
                    log.warning("%s; carrying on, and trying again in the background", error)
                self._lost = self._warned = True
                raise
            self._report.reconnects += self._lost
            self._lost = False
            return seconds

    def _converse(self, pushing: bool) -> float:
        began, feeds = time.perf_counter(), self.feeds
        for _ in range(3):
            try:
                self._open(feeds)
                if not self._epoch:
                    self._claim()
                request = self._push(feeds, pushing)
            except NotFoundError:  # the server has lost the job
                self._opened = frozenset()
            else:
                if request is not None:
                    return time.perf_counter() - began if request.caches else 0.0
            self._base, self._sent, pushing = 0, {}, True
            self._milestone |= self.progress.collected
        raise UnavailableError(f"the server keeps losing job {self._opening.job!r}")

    def _open(self, feeds: Mapping[str, Feed]) -> None:
        if not self._opened or not self._opened.issuperset(feeds):
            request = pb.OpenRequest()
            request.CopyFrom(self._opening)
            if not request.sites:
                request.streams.extend(feed.spec.to_message() for feed in feeds.values())
            self._link.open(request)
            self._opened = frozenset(stream.name for stream in request.streams)

    def _claim(self) -> pb.ClaimReply:
        request = pb.ClaimRequest(protocol=PROTOCOL, job=self._opening.job, slot=self.slot)
        try:
            reply = self._link.claim(request)
        except NotFoundError:
            self._opened = frozenset()
            self._open(self.feeds)
            reply = self._link.claim(request)
        self._epoch, self._others = reply.epoch or 1, dict(reply.others)
        return reply

    def _push(self, feeds: Mapping[str, Feed], pushing: bool) -> pb.PushRequest | None:
        """Returns the request, or None if the server wants the whole slot."""
        with self._marking:
            offers = self._marked or {name: feed.offer for name, feed in feeds.items()}
            progress, durable = self.progress, self._milestone
        if not (pushing or durable):
            offers, progress = {}, self._sent_progress
        request = pb.PushRequest(
            protocol=PROTOCOL,
            job=self._opening.job,
            slot=self.slot,
            epoch=self._epoch,
            base=self._base,
            progress=progress,
            durable=durable,
            draft_id=self.draft_id,
        )
        counts: dict[str, int] = {}
        for name, offer in offers.items():
            if (feed := feeds[name]).origin is None:
                feed.origin = self._others.get(name, 0)
            if cache := offer.cache(self._sent.get(name, {}), feed.origin):
                write_cache(request.caches.add(), name, cache)
                counts |= {name: cache.count} if cache.memory else {}
        if news := bool(request.caches) or progress != self._sent_progress:
            self._sequence += 1
        request.sequence = self._sequence if news else self._base
        self._ask_and_report(request, feeds)

        began = time.perf_counter()
        reply = self._link.push(request)
        self._report.network_seconds += time.perf_counter() - began
        if reply.outcome == pb.PushReply.OUTCOME_BEHIND:
            return None
        self._base, self._sent_progress = request.sequence, progress
        self._sent |= {name: offer.stamps for name, offer in offers.items()}
        self._counts |= counts
        with self._marking:
            self._milestone &= not (durable and progress == self.progress)
        self._hear(reply, feeds)
        return request

    def _ask_and_report(self, request: pb.PushRequest, feeds: Mapping[str, Feed]) -> None:
        for name, feed in feeds.items():
            if feed.pulls:
                want = request.wants.add(stream=name, version=feed.live.version if feed.live else 0)
                if feed.pulls_basis:
                    want.built = feed.live.built if isinstance(feed.live, LiveHead) else 0
        self._report.dropped_rows = sum(feed.dropped for feed in feeds.values())
        self._report.compute_seconds = sum(feed.seconds for feed in feeds.values())
        request.report.CopyFrom(self._report)

    def _hear(self, reply: pb.PushReply, feeds: Mapping[str, Feed]) -> None:
        for name, clock in reply.clocks.items():
            if (feed := feeds.get(name)) and feed.origin is not None:
                feed.others = clock - self._counts.get(name, 0) - feed.origin
        for model in reply.models:
            feed = feeds[model.stream]
            live, old = read_model(model, feed.spec.settings), feed.live
            if isinstance(live, LiveHead) and isinstance(old, LiveHead) and live.built == old.built:
                live = replace(live, excitation=live.excitation or old.excitation)
            feed.live = live
        if reply.draft:
            self.draft, self.draft_id = reply.draft, reply.draft_id
        self.phase, self.trouble = reply.phase, reply.trouble
