"""A job over fixed shards of data, which ends with a result."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from eigenstream.core.checks import at_most
from eigenstream.core.errors import IncompleteError, InputError, NotFoundError
from eigenstream.core.method import StreamState
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.encoding import write_fields
from eigenstream.proto.streams import MAX_SLOTS, StreamSpec, check_name, shard_name
from eigenstream.server.job import Admit, Job
from eigenstream.server.slot import LIVE_SECONDS, Slot
from eigenstream.store.results import Result

_SITE = ("job", "sites", "site", "shards", "data", "second_pass")  # what a checkpoint keeps of one


class FitJob(Job):
    """Goes through its phases as the shards of all its sites finish: collect, refine and done.

    It refines only if it has a second pass, which starts from a draft of the result.
    """

    def __init__(self, request: pb.OpenRequest) -> None:
        super().__init__(request.job)
        self.phase = pb.PHASE_COLLECT
        self.expected_sites, self.second_pass = request.sites, request.second_pass
        self.sites: dict[str, pb.OpenRequest] = {}
        self.draft = self.result = b""
        self.draft_id = self.failure = ""
        self._absent = -1.0, ""

    def nbytes(self, slot_growth: int = 0) -> int:
        return len(self.result) or super().nbytes(slot_growth)

    def join(
        self, request: pb.OpenRequest, specs: Sequence[StreamSpec], now: float, admit: Admit
    ) -> pb.OpenReply:
        reply = super().join(request, specs, now, admit)
        if self.phase == pb.PHASE_FAILED:  # running the command again tries the failed step again
            self.phase, self.failure = pb.PHASE_REFINE if self.draft else pb.PHASE_COLLECT, ""
        if request.site not in self.sites:
            site = self.sites[request.site] = pb.OpenRequest()
            write_fields(site, request, _SITE)
            for name in (shard_name(site.site, shard) for shard in range(site.shards)):
                self.slots[name] = Slot(name, seen_at=now)
        reply.shards, reply.second_pass = self.sites[request.site].shards, self.second_pass
        return reply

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

    def check_exportable(self, *, partial: bool) -> None:
        if self.failure:
            raise IncompleteError(self.failure)
        if not (self.result or partial):
            lacking = self.lacking() or "its last step"
            raise IncompleteError(f"job {self.name!r} is not done: it waits for {lacking}")

    def solver(self, lacking: str) -> Callable[[], bytes]:
        """In a phase that is ready, the call gives what `advance` takes."""
        return (lambda: self.result) if self.result else super().solver(lacking)

    def lacking(self) -> str:
        return self._missing(self.unfinished())

    def advance(self, result: bytes) -> None:
        if self.phase == pb.PHASE_COLLECT and self.second_pass:
            self.phase, self.draft = pb.PHASE_REFINE, result
            self.draft_id = hashlib.sha256(result).hexdigest()[:32]
        else:
            self._finish(result)

    def fail(self, cause: str) -> None:
        self.phase, self.failure = pb.PHASE_FAILED, f"job {self.name!r} failed: {cause}"

    def record(self) -> pb.JobRecord:
        sites, draft = self.sites.values(), self.draft
        return pb.JobRecord(sites=sites, draft=draft, draft_id=self.draft_id, result=self.result)

    def resume(self, record: pb.JobRecord) -> None:
        """Go back to the phase that a checkpoint was in."""
        if record.result:
            self._finish(record.result)
        elif record.draft:
            self.phase, self.draft, self.draft_id = pb.PHASE_REFINE, record.draft, record.draft_id

    def _answering(self) -> Callable[[StreamState], Any]:
        if self.ready() and self.draft:
            drafts = cache(partial(Result.from_bytes, self.draft))
            return lambda state: state.solve(draft=drafts()[state.name])
        return partial(StreamState.solve, drafting=self.ready() and self.second_pass)

    def _finish(self, result: bytes) -> None:
        """Shrink to the result."""
        for name, answer in Result.from_bytes(result).items():
            stream = self.streams[name]
            method = replace(stream.spec.method)  # a fresh one holds no CUDA graph
            stream.spec = replace(stream.spec, method=method)
            stream.figures = method.figures(answer)
            stream.live, stream.clock, stream.owed = None, answer.count, 0
        self.phase, self.result, self.draft = pb.PHASE_DONE, result, b""
        self.slots, self.slot_bytes = {}, 0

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
        shards = sum(site.shards for site in self.sites.values())
        if site := self.sites.get(request.site):
            if site.data != request.data:
                raise self._conflict(f"other data at site {request.site!r}")
            return shards
        check_name("site", request.site)
        if not request.shards:
            raise InputError("a site needs at least one shard")
        if len(self.sites) == self.expected_sites:
            raise self._conflict(f"its {self.expected_sites} sites, without {request.site!r}")
        at_most("the number of shards", max(shards + request.shards, request.sites), MAX_SLOTS)
        return shards + request.shards
