"""A job's sites, slots and phases. The hub calls these under its lock."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict

from eigenstream.core.errors import ConflictError, InputError, NotFoundError
from eigenstream.core.subspace.settings import at_most
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.caches import Cache
from eigenstream.proto.streams import (
    MAX_SLOT_BYTES,
    MAX_SLOTS,
    MAX_STREAMS,
    StreamSpec,
    check_name,
    shard_name,
)
from eigenstream.server.slot import LIVE_SECONDS, Slot
from eigenstream.server.snapshot import Snapshot
from eigenstream.server.streams import Stream, new_stream
from eigenstream.store.results import Result

_WORKSPACE = 4  # copies of its largest cache that a job's update may need
_MISSED_SECONDS = 900.0  # a faded slot stays this long, so that its worker's silence is noticed
_CROWD = 256  # but with more slots than this, it goes at once


class Job:
    def __init__(self, request: pb.OpenRequest, now: float) -> None:
        self.name, self.expected_sites = request.job, request.sites
        self.second_pass = request.second_pass
        self.phase = pb.PHASE_COLLECT if request.sites else pb.PHASE_LIVE
        self.sites: dict[str, pb.OpenRequest] = {}
        self.streams: dict[str, Stream] = {}
        self.slots: dict[str, Slot] = {}
        self.evicted: list[str] = []  # slots whose files are still to be removed
        self.draft = self.result = b""
        self.draft_id = self.failure = ""
        self.pushed_bytes = self.slot_bytes = self.reserved_bytes = self.model_bytes = 0
        self.changes = self.model_changes = 0
        self.saved_changes = (0, 0)
        self.deleted = False
        self._absent = (now - 1, "")

    @property
    def over(self) -> bool:
        return self.phase in (pb.PHASE_DONE, pb.PHASE_FAILED)

    def nbytes(self, slot_growth: int = 0) -> int:
        if self.phase == pb.PHASE_DONE:
            return len(self.result)
        return self.model_bytes + max(self.reserved_bytes, self.slot_bytes + slot_growth)

    def joining(self, request: pb.OpenRequest, specs: list[StreamSpec]) -> tuple[int, int]:
        """Check a request to join, and return the job's model and reserved bytes after it."""
        if (request.sites, request.second_pass) != (self.expected_sites, self.second_pass):
            raise self._conflict("another number of sites, or another kind of input")
        for spec in specs:
            if spec.name in self.streams:
                self._check_same(self.streams[spec.name].spec, spec)
        held = {name: stream.spec for name, stream in self.streams.items()}
        if self.expected_sites and held and held.keys() != {spec.name for spec in specs}:
            raise self._conflict("other streams")
        every = ({spec.name: spec for spec in specs} | held).values()
        at_most("the number of streams in a job", len(every), MAX_STREAMS)
        at_most("one worker's push, in bytes,", sum(s.wire_bytes for s in every), MAX_SLOT_BYTES)

        shards = sum(site.shards for site in self.sites.values())
        if self.expected_sites and (site := self.sites.get(request.site)):
            if site.data != request.data:
                raise self._conflict(f"other data at site {request.site!r}")
        elif self.expected_sites:
            check_name("site", request.site)
            if not request.shards:
                raise InputError("a site needs at least one shard")
            if len(self.sites) == self.expected_sites:
                raise self._conflict(f"its {self.expected_sites} sites, without {request.site!r}")
            shards += request.shards
            at_most("the number of shards", max(shards, self.expected_sites), MAX_SLOTS)
        sizes = [spec.cache_bytes for spec in every]
        return sum(sizes) + _WORKSPACE * max(sizes), shards * sum(sizes)

    def join(self, request: pb.OpenRequest, specs: list[StreamSpec], now: float) -> None:
        self.model_bytes, self.reserved_bytes = self.joining(request, specs)
        if self.phase == pb.PHASE_FAILED:  # running the command again tries the failed step again
            self.phase, self.failure = pb.PHASE_REFINE if self.draft else pb.PHASE_COLLECT, ""
        for spec in specs:
            if spec.name not in self.streams:
                self.streams[spec.name] = new_stream(spec)
                self.changes += 1
        if self.expected_sites and request.site not in self.sites:
            site = pb.OpenRequest(site=request.site, shards=request.shards, data=request.data)
            self.sites[request.site] = site
            for name in (shard_name(site.site, shard) for shard in range(site.shards)):
                self.slots[name] = Slot(name, seen_at=now)
            self.changes += 1

    def _check_same(self, held: StreamSpec, given: StreamSpec) -> None:
        ours, theirs = (asdict(spec.settings) | {"layer": spec.layer} for spec in (held, given))
        if ours.keys() != theirs.keys():
            raise self._conflict(f"another kind of stream named {held.name!r}")
        for key, value in ours.items():
            # The sketch's height follows the first launch's worker count, and later ones adopt it.
            if value != theirs[key] and key != "oversampling":
                raise self._conflict(f"{key} {value!r} for {held.name!r}, not {theirs[key]!r}")

    def _conflict(self, what: str) -> ConflictError:
        return ConflictError(f"job {self.name!r} already has {what}; use another job name")

    def stream(self, name: str) -> Stream:
        if name not in self.streams:
            raise NotFoundError(f"job {self.name!r} has no stream {name[:80]!r}")
        return self.streams[name]

    def slot(self, name: str) -> Slot:
        """The slot of that name. For a live worker it may be a new one, not yet in the job."""
        if name in self.slots:
            return self.slots[name]
        if self.expected_sites:
            raise NotFoundError(f"job {self.name!r} has no shard {name[:80]!r}")
        check_name("worker", name)
        at_most(f"the number of workers in job {self.name!r}", len(self.slots) + 1, MAX_SLOTS)
        return Slot(name)

    def accept(
        self, slot: Slot, request: pb.PushRequest, caches: Mapping[str, Cache], now: float
    ) -> None:
        """Replace the slot's caches and place together, and advance the streams' clocks."""
        changed = [
            (self.streams[name], c) for name, c in caches.items() if c is not slot.caches.get(name)
        ]
        labels = [stream.labels_with(cache) for stream, cache in changed]  # the last check
        for (stream, cache), united in zip(changed, labels, strict=True):
            stream.labels, old = united, slot.caches.get(stream.spec.name)
            # Rows that refill a lost slot are already in the clock that their worker knows.
            known = old.count if old else 0 if request.sequence == 1 else cache.count
            stream.clock = max(stream.clock + max(cache.count - known, 0), cache.clock)
            stream.touch(now)
        nbytes = sum(cache.nbytes for cache in caches.values())
        self.slot_bytes += nbytes - slot.nbytes
        slot.epoch, slot.sequence = request.epoch, request.sequence
        # A copy, since a part of a message would keep the whole message alive.
        slot.caches, slot.nbytes, slot.progress = caches, nbytes, copy.copy(request.progress)
        slot.pushed_at = slot.seen_at = now
        slot.changes += 1
        self.slots[slot.name] = slot

    def evict(self, now: float) -> None:
        """Drop the live workers whose caches have all faded away."""
        if self.phase != pb.PHASE_LIVE:
            return
        for slot in list(self.slots.values()):
            crowded = len(self.slots) > _CROWD and bool(slot.caches)
            faded = (self.streams[name].has_faded(cache) for name, cache in slot.caches.items())
            if (crowded or now - slot.seen_at > _MISSED_SECONDS) and all(faded):
                self.slot_bytes -= self.slots.pop(slot.name).nbytes
                self.evicted.append(slot.name)

    def finished(self, slot: Slot) -> bool:
        behind = self.phase == pb.PHASE_REFINE and slot.progress.refined != self.draft_id
        return slot.progress.collected and not behind

    def unfinished(self) -> Iterator[Slot]:
        return (slot for slot in self.slots.values() if not self.finished(slot))

    def ready(self) -> bool:
        """Whether every shard of every site has finished the current phase."""
        running = self.phase in (pb.PHASE_COLLECT, pb.PHASE_REFINE)
        return running and len(self.sites) == self.expected_sites and not any(self.unfinished())

    def lacking(self, slots: list[Slot]) -> str:
        """Words for the missing sites, or else for these shards."""
        if missing := self.expected_sites - len(self.sites):
            return f"{missing} of {self.expected_sites} sites"
        others = f" and {len(slots) - 1} more" if len(slots) > 1 else ""
        return f"shard {slots[0].name!r}{others}" if slots else ""

    def trouble(self, now: float) -> str:
        """Why the job failed, or who it needs and does not hear from. Worked out once a second."""
        if self.over or self.phase == pb.PHASE_LIVE:
            return self.failure
        if now - self._absent[0] >= 1:
            silent = [slot for slot in self.unfinished() if now - slot.seen_at > LIVE_SECONDS]
            self._absent = now, self.lacking(silent)
        return self._absent[1]

    def caches_of(self, stream: str) -> dict[str, Cache]:
        held = ((name, slot.caches) for name, slot in sorted(self.slots.items()))
        return {name: caches[stream] for name, caches in held if stream in caches}

    def snapshot(self) -> Snapshot:
        streams = [(s, self.caches_of(name), s.clock) for name, s in self.streams.items()]
        drafting = self.ready() and self.phase == pb.PHASE_COLLECT and self.second_pass
        lacking = self.lacking(list(self.unfinished())) if self.expected_sites else ""
        return Snapshot(streams, drafting, self.draft if self.ready() else b"", lacking)

    def advance(self, result: bytes) -> None:
        """Move on from a phase that is ready, given its snapshot's result."""
        if self.phase == pb.PHASE_COLLECT and self.second_pass:
            self.phase, self.draft = pb.PHASE_REFINE, result
            self.draft_id = hashlib.sha256(result).hexdigest()[:32]
        else:
            self.finish(result)
        self.changes += 1

    def finish(self, result: bytes) -> None:
        """Shrink to the result."""
        for name, answer in Result.from_bytes(result).items():
            stream = self.streams[name]
            stream.finish(answer)
            stream.clock, stream.owed = answer.count, 0
        self.phase, self.result, self.draft = pb.PHASE_DONE, result, b""
        self.slots, self.slot_bytes = {}, 0
