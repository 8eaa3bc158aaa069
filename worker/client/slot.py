"""The worker's side of the protocol for one slot. It has no thread, and retries nothing."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from eigenstream.core.concealing import concealed, exposure
from eigenstream.core.errors import InputError, NotFoundError, UnavailableError
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.summary import Summary
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL, Link
from eigenstream.worker.client.stream import PendingContribution, Stamps, WorkerStream

Streams = Mapping[str, WorkerStream]
_VOUCH_REST = 10  # times as long as a check of the input took, before a step makes another


@dataclass(frozen=True)
class Mark:
    """Contributions by stream, and the place in the data that they go together with."""

    pending: Mapping[str, PendingContribution]
    progress: pb.Progress


@dataclass
class _Acknowledged:
    """What the server is known to hold, which the next push need not repeat."""

    sequence: int = 0
    progress: pb.Progress = field(default_factory=pb.Progress)
    stamps: dict[str, Stamps] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    # The streams whose models it sent. After a restart, their versions may stand for other ones.
    pulled: set[str] = field(default_factory=set)


class SlotClient:
    """Opens the job, claims the slot and pushes what is new. It refills a server that lost any."""

    def __init__(
        self,
        link: Link,
        opening: pb.OpenRequest,
        name: str,
        vouch: Callable[[], object] = tuple,
        *,
        own_server: bool = False,
        guarded: bool = False,
    ) -> None:
        """`vouch` is called before anything new is pushed, and raises if its rows are in doubt.

        Only a server that the command started for itself is sent statistics that show their rows.
        If `guarded`, no push goes whose very means or covariance give a row away.
        """
        self.name, self.job = name, opening.job
        self.news = pb.PushReply()  # the job's phase and trouble, as last heard
        self.draft = "", b""  # its id, and its bytes
        self.report = pb.Report()
        self._link, self._opening, self._vouch = link, opening, vouch
        self._own_server, self._guarded, self._vouch_at = own_server, guarded, 0.0
        self._take = getattr(link, "take", None) if own_server else None  # see `Hub.take`
        self._opened: set[str] = set()
        self._epoch = self._sequence = 0
        # Only a live worker has these.
        self._run = ""
        self._model: pb.ModelMark | None = None
        self._origins: Mapping[str, int] = {}  # the other slots' rows at the claim, by stream
        self._held = _Acknowledged()

    def claim(self, streams: Streams) -> pb.ClaimReply:
        """Take the slot over, and return what it holds."""
        self._open(streams)
        request = pb.ClaimRequest(protocol=PROTOCOL, job=self.job, slot=self.name, run=self._run)
        request.joined = self._opening.joined
        try:
            reply = self._link.claim(request)
        except NotFoundError as error:
            self._opened = set()
            raise UnavailableError(f"the server has lost job {self.job!r}") from error
        self._epoch, self._origins = reply.epoch or 1, dict(reply.others)
        return reply

    def exchange(self, streams: Streams, mark: Mark, *, heartbeat: bool, wait: bool) -> bool:
        """One push and pull. Returns whether it sent any contribution.

        A `heartbeat` sends none unless it must. With `wait`, the models pulled include this push.
        """
        for _ in range(3):  # a server may lose the job, and then be found to lack the slot
            try:
                self._open(streams)
                if not self._epoch:
                    self.claim(streams)
                if request := self._push(streams, mark, heartbeat, wait):
                    return bool(request.caches)
            except NotFoundError:
                self._opened = set()
            except UnavailableError:
                self._held.pulled.clear()
                raise
            self._held, heartbeat = _Acknowledged(), False
        raise UnavailableError(f"the server keeps losing job {self.job!r}")

    def _open(self, streams: Streams) -> None:
        if not self._opened.issuperset(streams):
            request = pb.OpenRequest()
            request.CopyFrom(self._opening)
            if self._model is not None:
                request.model.CopyFrom(self._model)
            request.streams.extend(stream.spec.to_message() for stream in streams.values())
            joined = self._link.open(request).joined
            self._opening.joined = request.joined or joined
            self._opened = set(streams)

    def _push(
        self, streams: Streams, mark: Mark, heartbeat: bool, wait: bool
    ) -> pb.PushRequest | None:
        """Returns the request, or None if the server wants the whole slot."""
        held = self._held
        durable = mark.progress.collected and mark.progress != held.progress
        mark = Mark({}, held.progress) if heartbeat and not durable else mark
        mark, news = self._screened(streams, mark)
        request = pb.PushRequest(
            protocol=PROTOCOL,
            job=self.job,
            slot=self.name,
            run=self._run,
            shards=self._opening.shards,
            epoch=self._epoch,
            base=held.sequence,
            progress=mark.progress,
            durable=durable and not self._own_server,  # which would end with this worker
            wait=wait,
            draft_id=self.draft[0],
        )
        handed = self._add_caches(request, streams, news)
        self._add_trails(request, mark, news)
        if changed := bool(request.caches) or mark.progress != held.progress:
            self._check_input(step=wait and not durable)
        self._sequence += changed
        request.sequence = self._sequence if changed else held.sequence
        self._ask_and_report(request, streams)

        began = time.perf_counter()
        reply = self._take(request, handed) if self._take and handed else self._link.push(request)
        self.report.network_seconds += time.perf_counter() - began
        if reply.outcome == pb.PushReply.OUTCOME_BEHIND:
            return None
        held.sequence, held.progress = request.sequence, mark.progress
        for name, pending in mark.pending.items():
            held.stamps[name], held.counts[name] = pending.stamps, pending.count
        self._hear(reply, streams)
        return request

    def _news(self, mark: Mark) -> dict[str, Contribution]:
        stamps, origins = self._held.stamps, self._origins
        found = {n: p.since(stamps.get(n, {}), origins.get(n, 0)) for n, p in mark.pending.items()}
        return {name: new for name, new in found.items() if new}

    def _screened(self, streams: Streams, mark: Mark) -> tuple[Mark, dict[str, Contribution]]:
        """What may go, and its news. A push may wait for more rows, or be refused if none come."""
        news = self._news(mark)
        for name, new in news.items() if self._guarded else ():
            if words := exposure(new.statistics, streams[name].spec.method.settings):
                if mark.progress.collected:
                    raise InputError(
                        f"shard {self.name!r} has {words}, which the server could read from its "
                        "statistics; use fewer workers or --shards if other shards have more, or "
                        "pass --reveal-rare-rows to allow that"
                    )
                return Mark({}, self._held.progress), {}
        return mark, news

    def _add_caches(
        self, request: pb.PushRequest, streams: Streams, news: Mapping[str, Contribution]
    ) -> dict[str, Contribution]:
        """Returns those that a hub in this process can take as they are, with no copy."""
        handed = {}
        for name, new in news.items():
            if self._take and isinstance(new.statistics, Summary):
                request.caches.add(stream=name)
                handed[name] = new
            else:
                sent = (
                    new if self._own_server else replace(new, statistics=concealed(new.statistics))
                )
                streams[name].spec.write_contribution(request.caches.add(), sent)
        return handed

    def _add_trails(
        self, request: pb.PushRequest, mark: Mark, news: Mapping[str, Contribution]
    ) -> None:
        """Only a live worker has any."""

    def _check_input(self, *, step: bool) -> None:
        """Steps and rounds come too often to look at thousands of files for each."""
        if not step or time.monotonic() >= self._vouch_at:
            began = time.monotonic()
            self._vouch()
            self._vouch_at = began + _VOUCH_REST * (time.monotonic() - began)

    def _ask_and_report(self, request: pb.PushRequest, streams: Streams) -> None:
        for name, stream in streams.items():
            if stream.pulls:
                live = stream.live if name in self._held.pulled else None
                want = request.wants.add(stream=name, version=getattr(live, "version", 0))
                if stream.pulls_detail:
                    stream.spec.encoding.want_detail(want, stream.pulls_detail, live)
        self.report.dropped_rows = sum(stream.dropped for stream in streams.values())
        self.report.compute_seconds = sum(stream.seconds for stream in streams.values())
        request.report.CopyFrom(self.report)

    def _hear(self, reply: pb.PushReply, streams: Streams) -> None:
        for name, own in self._held.counts.items():
            streams[name].others = reply.clocks[name] - own - self._origins.get(name, 0)
        for model in reply.models:
            stream = streams[model.stream]
            stream.live = stream.spec.read_model(model, stream.live)
            self._held.pulled.add(model.stream)
        if reply.draft:  # it is sent once
            self.draft = reply.draft_id, reply.draft
        self.news = reply
