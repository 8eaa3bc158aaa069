"""A job over fixed shards of data, which ends with a result."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

from eigenstream.core.checks import at_most
from eigenstream.core.errors import ConflictError, IncompleteError, InputError, NotFoundError
from eigenstream.core.heads.targets import Label
from eigenstream.core.merging import Part, check_mergeable, unlike_names
from eigenstream.core.method import StreamState
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.encoding import write_fields
from eigenstream.proto.streams import MAX_SLOTS, StreamSpec, check_name, shard_name
from eigenstream.server.job import Admit, Job
from eigenstream.server.slot import LIVE_SECONDS, Slot
from eigenstream.store.results import Result
from eigenstream.store.summaries import of_fit
from eigenstream.store.vocabulary import misleads

# What a checkpoint keeps of a site, with its marks and names.
_SITE = ("job", "sites", "site", "shards", "data", "second_pass", "in_order")
_MAX_FILES = 1_000_000


class FitJob(Job):
    """Goes through its phases as the shards of all its sites finish: collect, refine and done.

    It refines only if it has a second pass, which starts from a draft of the result.
    """

    def __init__(self, request: pb.OpenRequest) -> None:
        super().__init__(request.job)
        self.phase = pb.PHASE_COLLECT
        self.expected_sites, self.second_pass = request.sites, request.second_pass
        self.sites: dict[str, pb.OpenRequest] = {}
        self.draft = self.result = self.summary = b""
        self.draft_id = self.failure = ""
        self._absent, self._site_bytes = (-1.0, ""), 0

    def nbytes(self, slot_growth: int = 0) -> int:
        return self._site_bytes + (
            len(self.result) + len(self.summary) or super().nbytes(slot_growth)
        )

    def join(
        self, request: pb.OpenRequest, specs: Sequence[StreamSpec], now: float, admit: Admit
    ) -> pb.OpenReply:
        reply = super().join(request, specs, now, admit)
        if self.phase == pb.PHASE_FAILED:  # running the command again tries the failed step again
            self.phase, self.failure = pb.PHASE_REFINE if self.draft else pb.PHASE_COLLECT, ""
        if request.site not in self.sites:
            site = self.sites[request.site] = pb.OpenRequest()
            write_fields(site, request, _SITE)
            self._absent = -1.0, ""
            for name in (shard_name(site.site, shard) for shard in range(site.shards)):
                self.slots[name] = Slot(name, seen_at=now)
        site = self.sites[request.site]
        site.summary |= request.summary
        # A site's first request may have had no use for these, or come from an older release.
        for key in ("marks", "columns", "targets"):
            if not getattr(site, key):
                getattr(site, key).extend(getattr(request, key))
        if not site.names.ByteSize():
            site.names.CopyFrom(request.names)
        self._site_bytes = sum(each.ByteSize() for each in self.sites.values())
        write_fields(reply, site, ("shards", "summary", "in_order"))
        reply.second_pass = self.second_pass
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
        sites = self.sites.values()
        reply.names.CopyFrom(max((site.names for site in sites), key=pb.Labels.ByteSize))
        reply.columns.extend(max((site.columns for site in sites), key=len))
        reply.targets.extend(max((site.targets for site in sites), key=len))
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
        marks = [mark for site in self.sites.values() for mark in site.marks]
        return lambda: of_fit({s.name: _whole(s) for s in states}, layers, marks).to_bytes()

    def solver(self, lacking: str) -> Callable[[], bytes]:
        """In a phase that is ready, the call gives what `advance` takes."""
        return (lambda: self.result) if self.result else super().solver(lacking)

    def lacking(self) -> str:
        return self._missing(self.unfinished())

    def advance(self, result: bytes, summary: bytes) -> None:
        """With no `result`, the job ends with its summary alone."""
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
        shards = sum(site.shards for site in self.sites.values())
        if (site := self.sites.get(request.site)) and site.data != request.data:
            raise self._conflict(f"other data at site {request.site!r}")
        self._check_beside_others(request)
        if site:
            return shards
        check_name("site", request.site)
        if not request.shards:
            raise InputError("a site needs at least one shard")
        if len(self.sites) == self.expected_sites:
            raise self._conflict(f"its {self.expected_sites} sites, without {request.site!r}")
        at_most("the number of shards", max(shards + request.shards, request.sites), MAX_SLOTS)
        return shards + request.shards

    def _check_beside_others(self, request: pb.OpenRequest) -> None:
        at_most("the number of a site's files", len(request.marks), _MAX_FILES)
        marks = set(request.marks)
        named = _named(request)
        for site in (site for site in self.sites.values() if site.site != request.site):
            for words, theirs in _named(site).items():
                if how := unlike_names(named[words], theirs):
                    raise ConflictError(
                        f"sites {site.site!r} and {request.site!r} differ in their {words}: {how}; "
                        "give every site the same ones, in the same order"
                    )
            if bool(site.targets) != bool(request.targets) and misleads(
                site.targets or request.targets
            ):
                raise ConflictError(
                    f"only one of sites {site.site!r} and {request.site!r} names its targets, and "
                    "a number may be such a name or a code; save both as a ClassLabel, or neither"
                )
            if not marks.isdisjoint(site.marks):
                raise ConflictError(
                    f"site {request.site!r} has a file that site {site.site!r} has already given "
                    f"job {self.name!r}, so its rows would count twice"
                )


def _named(site: pb.OpenRequest) -> dict[str, Sequence[Label]]:
    labels: list[Label] = [*site.names.numbers, *site.names.texts]
    return {"columns": site.columns, "targets": site.targets, "labels' names": labels}


def _whole(state: StreamState) -> Part:
    """All the shards' statistics as one. A layer that no row reached has empty ones."""
    held = [part.statistics for part in state.contributions.values() if part.statistics]
    parts = held or [state.method.accumulator().snapshot()]
    return reduce(Part.joined, (Part(state.method.settings, each) for each in parts))
