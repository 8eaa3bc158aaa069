"""A live worker's side of the protocol: which run it is, and of which model."""

import logging
import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from eigenstream.core.concealing import exposure
from eigenstream.core.errors import ConflictError, EigenstreamError, InputError
from eigenstream.core.method import Contribution
from eigenstream.proto import roster
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import Link
from eigenstream.worker.capture.weights import WatchedWeights
from eigenstream.worker.client.slot import Mark, SlotClient, Streams
from eigenstream.worker.client.stream import PendingContribution

log = logging.getLogger("eigenstream")
_HELD_SECONDS = 10.0  # most classes have a second row by then


@dataclass
class Identity:
    """Who a live worker is. A loaded state brings its own `name` and `run`."""

    name: str | None = None  # the one that it asks a server for
    run: str = field(default_factory=lambda: secrets.token_hex(8))
    weights: WatchedWeights | None = None  # once the model has run, unless the streams forget
    chosen: str | None = None  # the name that its user gave it
    streams: Streams = field(default_factory=dict)  # all its own, on any server
    guarded: bool = False  # whether to hold back statistics that give a row away


class LiveClient(SlotClient):
    """Sends what lets the server count its rows once, and passes on what the server says of them.

    It keeps offering rows that the job has refused, since a job that turns out to follow training
    takes any model. Meanwhile `check` raises the refusal.
    """

    def __init__(self, link: Link, opening: pb.OpenRequest, identity: Identity) -> None:
        super().__init__(link, opening, identity.name or "")
        self._identity = identity
        self._refusal: EigenstreamError | None = None
        self._exposing: dict[str, str] = {}  # words for each stream that is held back
        self._fresh = False  # whether its slot was empty when it claimed it
        self._patient_until, self._said = math.inf, set[str]()

    def check(self) -> None:
        """After a flush: raise if rows have stayed behind, and warn if they repeat another's."""
        if refusal := self._refusal:
            raise refusal
        if words := self._exposure():
            raise InputError(words)
        if names := self.news.redealt:
            self._say(roster.doubled(self.job, names))
        elif twin := self.news.twin:
            self._say(
                f"workers {self.name!r} and {twin!r} have given job {self.job!r} the same rows, "
                "which count once"
            )
        elif earlier := self.news.abandoned or self._namesake:
            self._say(
                f"the rows of the earlier worker {earlier!r} still count in job {self.job!r}; "
                "if this run has read them again in another order, remove it with "
                "`eigenstream delete --site`",
                once="earlier",
            )

    @property
    def _namesake(self) -> str:
        """The earlier run whose name this one asked for, once this one has ended."""
        name, ended = self._identity.name or "", self._held.progress.collected
        return name if ended and self._fresh and self.name != name else ""

    def claim(self, streams: Streams) -> pb.ClaimReply:
        self.name, self._run = self._identity.name or "", self._identity.run
        reply = super().claim(streams)
        self.name = reply.slot or self.name
        if not reply.slot:
            self._say("the server is too old to notice a rerun or another model; upgrade it")
        self._fresh, restored = not reply.rows, (stream.restored for stream in streams.values())
        if (dropped := reply.rows - max(restored, default=0)) > 0:
            chosen = self._identity.chosen
            if chosen and reply.progress.collected and chosen not in _names_in(self.name):
                self._epoch = 0  # or the next push would take the slot over
                raise ConflictError(
                    f"worker {self.name!r} of job {self.job!r} finished with {dropped:,} more rows "
                    f"than the loaded state has, which would be lost; start {chosen!r} with no "
                    f"state or, to replace them, pass worker={self.name!r}"
                )
            self._say(
                f"worker {self.name!r} had given job {self.job!r} {dropped:,} more rows than the "
                "loaded state has; they no longer count, unless this run reads them again"
            )
        return reply

    def exchange(self, streams: Streams, mark: Mark, *, heartbeat: bool, wait: bool) -> bool:
        if (weights := self._identity.weights) and (model := weights.mark) is not self._model:
            self._model, self._opened = model, set()
        try:
            self._open(streams)
        except ConflictError as error:
            self._refusal = error
            self._say(f"not pushing to job {self.job!r}: {error}")
            return False
        self._refusal = None
        return super().exchange(streams, mark, heartbeat=heartbeat, wait=wait)

    def _screened(self, streams: Streams, mark: Mark) -> tuple[Mark, dict[str, Contribution]]:
        """Each stream waits for more rows by itself, since a rare expert may never get them."""
        news = self._news(mark)
        if not (self._identity.guarded and news):
            return mark, news
        found = (
            (n, exposure(new.statistics, streams[n].spec.method.settings))
            for n, new in news.items()
        )
        self._exposing = {name: words for name, words in found if words}
        if not self._exposing:
            self._patient_until = math.inf
            return mark, news
        self._patient_until = min(self._patient_until, time.monotonic() + _HELD_SECONDS)
        if time.monotonic() > self._patient_until:
            self._say(self._exposure(), once="exposure")
        pending = {name: each for name, each in mark.pending.items() if name not in self._exposing}
        return Mark(pending, pb.Progress()), {n: news[n] for n in pending if n in news}

    def _add_trails(
        self, request: pb.PushRequest, mark: Mark, news: Mapping[str, Contribution]
    ) -> None:
        """Each server hears of every stream, since any one may tell two workers apart."""
        for cache in request.caches:
            if news[cache.stream].statistics:
                _write_trail(cache.trail, mark.pending[cache.stream])
        if request.caches or request.durable:
            for name, stream in list(self._identity.streams.items()):
                if name not in self._opened and (pending := stream.pending).count:
                    _write_trail(request.elsewhere[name], pending)

    def _exposure(self) -> str:
        for name, words in self._exposing.items():
            return (
                f"{name!r} is held back, as it has {words}, which the server could read from its "
                "statistics; give it more rows, or pass reveal_rare_rows=True to allow that"
            )
        return ""

    def _say(self, warning: str, once: str = "") -> None:
        """`once` stands for all the warnings of its kind."""
        if (once or warning) not in self._said:
            self._said.add(once or warning)
            log.warning("%s", warning)


def _write_trail(trail: pb.Trail, pending: PendingContribution) -> None:
    if digest := pending.digest:
        trail.rows, trail.spans = digest.rows, digest.concealed.spans


def _names_in(slot: str) -> tuple[str, str]:
    """A slot's name, and the one that it had before any suffix."""
    return slot, slot.rpartition("~")[0]
