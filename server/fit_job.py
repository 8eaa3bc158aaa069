"""A job over fixed shards of data, which ends with a result."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from eigenstream.core.checks import at_most
from eigenstream.core.errors import (
    BusyError,
    ConflictError,
    IncompleteError,
    InputError,
    LimitError,
    NotFoundError,
    SupersededError,
)
from eigenstream.core.merging import check_mergeable
from eigenstream.core.method import Contribution, StreamState
from eigenstream.core.sharding import fades_apart, follows_gradients
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.encoding import write_fields
from eigenstream.proto.streams import MAX_SLOTS, StreamSpec, check_name, shard_name
from eigenstream.server.charge import Charge
from eigenstream.server.job import Admit, Job
from eigenstream.server.leases import Leases
from eigenstream.server.shards import as_one, keeping_statistics, rewind
from eigenstream.server.sites import Sites
from eigenstream.server.slot import LIVE_SECONDS, Slot
from eigenstream.server.stream import Stream
from eigenstream.store.results import Result
from eigenstream.store.summaries import of_fit

_AMPLE = 8  # times what every site would need with its spare shards, which must be free for them


class FitJob(Job):
    """Goes through its phases as the shards of all its sites finish: collect, refine and done.

    It refines only if it has a second pass, which starts from a draft of the result.
    """

    def __init__(self, request: pb.OpenRequest) -> None:
        super().__init__(request.job)
        self.phase = pb.PHASE_COLLECT
        self.expected_sites, self.second_pass = request.sites, request.second_pass
        self.sites = Sites()
        self.draft = self.result = self.summary = b""
        self.draft_id = self.failure = ""
        self._absent = -1.0, ""
        self.drops = 0  # of sites, each of which voids a solve that is under way
        self._leases: dict[str, Leases] = {}
        self._moved_before = 0  # under leases that have ended

    @property
    def moved_shards(self) -> int:
        return self._moved_before + sum(leases.moved for leases in self._leases.values())

    def nbytes(self, slot_growth: int = 0) -> int:
        return self.sites.nbytes + (
            len(self.result) + len(self.summary) or super().nbytes(slot_growth)
        )

    def join(
        self, request: pb.OpenRequest, specs: Sequence[StreamSpec], now: float, admit: Admit
    ) -> pb.OpenReply:
        request, reply = self._admitted(request, specs, now, admit)
        if self.phase == pb.PHASE_FAILED:  # running the command again tries the failed step again
            self.phase, self.failure = pb.PHASE_REFINE if self.draft else pb.PHASE_COLLECT, ""
        if request.site not in self.sites:
            self._absent = -1.0, ""
            for name in (shard_name(request.site, shard) for shard in range(request.shards)):
                self.slots[name] = Slot(name, seen_at=now)
        write_fields(reply, self.sites.add(request), ("shards", "summary", "in_order"))
        reply.second_pass, reply.leases = self.second_pass, True
        return reply

    def lease(self, request: pb.LeaseRequest, now: float) -> pb.LeaseReply:
        """Hear from a site's worker, and tell it its shards. A job that is over has none."""
        reply = pb.LeaseReply()
        if not self.over:
            if request.site not in self._leases:
                self._leases[request.site] = Leases(self._slots_of(request.site), now)
            reply = self._leases[request.site].renew(request, self.phase, self.finished, now)
        reply.phase, reply.trouble = self.phase, self.trouble(now)
        return reply

    def accept(
        self, request: pb.PushRequest, pushed: Mapping[str, Contribution], now: float, admit: Admit
    ) -> None:
        slot = self.slot(request.slot)
        if request.shards not in (0, self.sites[slot.name.rpartition("/")[0]].shards):
            raise SupersededError(f"job {self.name!r} has been begun again, with other shards")
        held = slot.contributions if slot.progress.collected else {}
        pushed = {name: keeping_statistics(held.get(name), new) for name, new in pushed.items()}
        super().accept(request, pushed, now, admit)

    def state(self, stream: Stream) -> StreamState:
        state = super().state(stream)
        apart = fades_apart(state.method.settings, self.expected_sites)
        return replace(state, clock=0) if apart else state  # at which nothing has aged

    def drop(self, site: str, now: float) -> None:
        """Remove a site, and all that came of its rows. The job waits for one in its place."""
        if self.phase == pb.PHASE_DONE:
            raise ConflictError(f"job {self.name!r} is done, so it can only be deleted whole")
        for slot in self._slots_of(site):
            del self.slots[slot.name]
            self.refused.pop(slot.name, None)
        self.sites.remove(site)
        self._end_leases(site)
        # Under the plain rule every gradient was taken at a basis that the site had moved.
        plain = any(follows_gradients(s.spec.method.settings) for s in self.streams.values())
        for slot in self.slots.values() if self.draft or plain else ():
            rewind(slot, to_start=plain)
        self.drops += 1
        self.phase, self.draft, self.draft_id, self.failure = pb.PHASE_COLLECT, b"", "", ""
        self.slot_bytes = sum(slot.nbytes for slot in self.slots.values())
        self._absent = -1.0, ""
        # New ones, so that a step that is under way leaves no model behind.
        self.streams = {name: Stream(stream.spec) for name, stream in self.streams.items()}
        for stream in self.streams.values():
            parts = self.state(stream).contributions.values()
            stream.clock = sum(part.count for part in parts)
            for part in (part for part in parts if part.statistics):
                stream.shared = stream.spec.method.reconcile(stream.shared, part.statistics)
            stream.touch(now)

    def slot(self, name: str) -> Slot:
        if name not in self.slots:
            raise NotFoundError(f"job {self.name!r} has no shard {name[:80]!r}")
        return self.slots[name]

    def finished(self, slot: Slot) -> bool:
        behind = self.phase == pb.PHASE_REFINE and slot.progress.refined != self.draft_id
        return slot.progress.collected and not behind

    def ready(self) -> bool:
        """Whether every shard of every site has finished the current phase."""
        return not self.over and not self.lacking()

    def trouble(self, now: float) -> str:
        """Every push asks, so it is worked out only once a second."""
        if not self.over and now - self._absent[0] >= 1:
            silent = [slot for slot in self.unfinished() if now - slot.seen_at > LIVE_SECONDS]
            self._absent = now, self._missing(silent)
        return self.failure if self.over else self._absent[1]

    def inform(self, reply: pb.PushReply, request: pb.PushRequest, now: float) -> None:
        super().inform(reply, request, now)
        if self.phase == pb.PHASE_REFINE:
            reply.draft_id = self.draft_id
            reply.draft = b"" if request.draft_id == self.draft_id else self.draft

    def begin_export(self, request: pb.ExportRequest, reply: pb.ExportReply) -> None:
        """Refuse, or else fill in all but the result."""
        if self.failure:
            raise IncompleteError(self.failure)
        if not (self.result or request.partial):
            lacking = self.lacking() or "its last step"
            raise IncompleteError(f"job {self.name!r} is not done: it waits for {lacking}")
        if request.summary and not self.summary:
            raise NotFoundError(f"job {self.name!r} has no summary")
        reply.summary = self.summary if request.summary else b""
        self.sites.write_names(reply)
        for name, stream in self.streams.items():
            if source := getattr(stream.spec.method.settings, "source", ""):
                reply.bases[name] = source

    @property
    def keeps_summary(self) -> bool:
        return any(site.summary for site in self.sites.values())

    def summariser(self, result: bytes) -> Callable[[], bytes]:
        """A call that makes the summary away from the hub's lock, if it is wanted and due."""
        if (result and self._drafting) or not self.keeps_summary:
            return bytes
        states = [self.state(stream) for stream in self.streams.values()]
        layers = {name: s.spec.layer for name, s in self.streams.items() if s.spec.layer}
        marks = self.sites.marks
        return lambda: of_fit({s.name: as_one(s) for s in states}, layers, marks).to_bytes()

    def solver(self, lacking: str) -> Callable[[], bytes]:
        """In a phase that is ready, the call gives what `advance` takes."""
        return (lambda: self.result) if self.result else super().solver(lacking)

    def lacking(self) -> str:
        return self._missing(self.unfinished())

    def advance(self, result: bytes, summary: bytes) -> None:
        """With no `result`, the job ends with its summary alone."""
        if not self.ready():  # a site was dropped meanwhile
            return
        if result and self._drafting:
            self.phase, self.draft = pb.PHASE_REFINE, result
            self.draft_id = hashlib.sha256(result).hexdigest()[:32]
        else:
            self._finish(result or Result({}).to_bytes(), summary)

    def fail(self, cause: str) -> None:
        self.phase, self.failure = pb.PHASE_FAILED, f"job {self.name!r} failed: {cause}"

    def record(self) -> pb.JobRecord:
        record = pb.JobRecord(sites=self.sites.values())
        write_fields(record, self, ("draft", "draft_id", "result", "summary"))
        return record

    def resume(self, record: pb.JobRecord) -> None:
        """Go back to the phase that a checkpoint was in."""
        if record.result:
            self._finish(record.result, record.summary)
        elif record.draft:
            self.phase, self.draft, self.draft_id = pb.PHASE_REFINE, record.draft, record.draft_id

    @property
    def _drafting(self) -> bool:
        return self.phase == pb.PHASE_COLLECT and self.second_pass

    def _admitted(
        self, request: pb.OpenRequest, specs: Sequence[StreamSpec], now: float, admit: Admit
    ) -> tuple[pb.OpenRequest, pb.OpenReply]:
        """A new site gets spare shards only if they leave ample room for other sites and jobs."""
        sites = self.expected_sites

        def ample(growth: int, charge: Charge) -> None:
            admit(_AMPLE * sites * growth, charge)

        wanted = request.shards < request.most_shards <= MAX_SLOTS // (2 * sites)
        if wanted and request.shards and request.site not in self.sites:
            finer = copy.copy(request)
            finer.shards = request.most_shards
            with suppress(LimitError, BusyError):
                return finer, super().join(finer, specs, now, ample)
        return request, super().join(request, specs, now, admit)

    def _slots_of(self, site: str) -> list[Slot]:
        if site not in self.sites:
            raise NotFoundError(f"job {self.name!r} has no site {site[:80]!r}")
        return [self.slots[shard_name(site, shard)] for shard in range(self.sites[site].shards)]

    def _end_leases(self, *sites: str) -> None:
        ended = [self._leases.pop(site) for site in sites if site in self._leases]
        self._moved_before += sum(leases.moved for leases in ended)

    def _answering(self) -> Callable[[StreamState], Any]:
        if self.ready() and self.draft:
            drafts = cache(partial(Result.from_bytes, self.draft))
            return lambda state: state.solve(draft=drafts()[state.name])
        return partial(StreamState.solve, drafting=self.ready() and self.second_pass)

    def _finish(self, result: bytes, summary: bytes) -> None:
        """Shrink to the result, and any summary."""
        for name, answer in Result.from_bytes(result).items():
            stream = self.streams[name]
            method = replace(stream.spec.method)  # a fresh one holds no CUDA graph
            stream.spec = replace(stream.spec, method=method)
            stream.figures = method.figures(answer)
            stream.live, stream.clock, stream.owed = None, answer.count, 0
        self.phase, self.result, self.summary, self.draft = pb.PHASE_DONE, result, summary, b""
        self.slots, self.slot_bytes = {}, 0
        self._end_leases(*self.sites)

    def _missing(self, slots: list[Slot]) -> str:
        """Words for the missing sites, or else for these shards."""
        if missing := self.expected_sites - len(self.sites):
            return f"{missing} of {self.expected_sites} sites"
        others = f" and {len(slots) - 1} more" if len(slots) > 1 else ""
        return f"shard {slots[0].name!r}{others}" if slots else ""

    def _check_joining(self, request: pb.OpenRequest, specs: Sequence[StreamSpec]) -> int:
        if request.sites != self.expected_sites:
            raise self._conflict("another number of sites")
        if self.streams and self.streams.keys() != {spec.name for spec in specs}:
            raise self._conflict("other streams")
        if request.summary and self.result and not self.summary:
            raise self._conflict("a result, but no summary")
        for spec in specs if request.summary else ():
            check_mergeable(spec.method.settings)
        shards = self.sites.shards
        if (site := self.sites.get(request.site)) and site.data != request.data:
            raise self._conflict(f"other data at site {request.site!r}")
        self.sites.check(request)
        absent = self.expected_sites - len(self.sites)  # each of which keeps room for one shard
        if site:
            return shards + absent
        check_name("site", request.site)
        if not request.shards:
            raise InputError("a site needs at least one shard")
        if len(self.sites) == self.expected_sites:
            raise self._conflict(f"its {self.expected_sites} sites, without {request.site!r}")
        at_most("the number of shards", max(shards + request.shards, request.sites), MAX_SLOTS)
        return shards + request.shards + absent - 1
