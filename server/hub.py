"""The server's state machine: many jobs under one lock and one memory budget.

It has no threads and no sockets. A call holds the lock only to look at or swap references, so a
push never waits for an update, or for another worker's decoding.
"""

from __future__ import annotations

import copy
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable

import torch

from eigenstream.core.errors import (
    ConflictError,
    EigenstreamError,
    IncompleteError,
    InputError,
    LimitError,
    NotFoundError,
)
from eigenstream.core.linalg.precision import precise
from eigenstream.core.subspace.settings import at_most
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.caches import Cache, read_cache
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.models import write_model
from eigenstream.proto.streams import MAX_JOBS, MAX_STREAMS, StreamSpec, check_name
from eigenstream.server import status
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.job import Job
from eigenstream.server.slot import LIVE_SECONDS
from eigenstream.server.streams import Stream

log = logging.getLogger("eigenstream.server")
_OUTCOMES = {
    pb.PushReply.OUTCOME_ACCEPTED: "accepted",
    pb.PushReply.OUTCOME_REPEATED: "repeated",
    pb.PushReply.OUTCOME_BEHIND: "behind",
}


class Hub:
    def __init__(
        self,
        checkpoints: Checkpoints | None = None,
        memory: int | None = None,
        device: torch.device | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.memory = memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        self.changed = threading.Event()  # wakes the update loop
        self._checkpoints, self._now = checkpoints, clock
        self._device = device or torch.device("cpu")
        self._lock = threading.Lock()
        self._pushes = Counter(dict.fromkeys([*_OUTCOMES.values(), "refused"], 0))
        self._in_flight = 0
        self._jobs = checkpoints.load(self._device, clock()) if checkpoints else {}

    def open(self, request: pb.OpenRequest) -> pb.OpenReply:
        _check_protocol(request.protocol)
        check_name("job", request.job)
        at_most("the number of streams in a job", len(request.streams), MAX_STREAMS)
        at_most("the length of a data fingerprint", len(request.data), 200)
        specs = [StreamSpec.from_message(stream) for stream in request.streams]
        if not specs or len({spec.name for spec in specs}) < len(specs):
            raise InputError("a job needs one or more streams, with distinct names")
        with self._lock:
            job = self._jobs.get(request.job) or Job(request, self._now())
            if new := job.name not in self._jobs:
                at_most("the number of jobs", len(self._jobs) + 1, MAX_JOBS)
            model, reserved = job.joining(request, specs)
            if not job.over:
                self._admit(model + max(reserved, job.slot_bytes) - job.nbytes())
            job.join(request, specs, self._now())
            self._jobs[job.name] = job
            shards = job.sites[request.site].shards if job.expected_sites else 0
            streams = [job.streams[spec.name].spec.to_message() for spec in specs]
        if new:
            log.info("opened job %r", job.name)
        return pb.OpenReply(shards=shards, streams=streams)

    def claim(self, request: pb.ClaimRequest) -> pb.ClaimReply:
        with self._lock:
            job, now = self._job(request.protocol, request.job), self._now()
            if job.over:
                return pb.ClaimReply(progress=pb.Progress(collected=True))
            slot = job.slots[request.slot] = job.slot(request.slot)
            # Epochs follow the wall clock, so they still grow after a server has lost its disk.
            slot.epoch, slot.sequence = max(slot.epoch + 1, int(now * 1e6)), 0
            slot.seen_at, slot.changes = now, slot.changes + 1
            slot, reply = copy.copy(slot), pb.ClaimReply(epoch=slot.epoch)
            for name, stream in job.streams.items():
                reply.others[name] = max(stream.clock - slot.caches.get(name, Cache()).count, 0)
        if job.expected_sites:
            slot.write_caches(reply)
        return reply

    def push(self, request: pb.PushRequest, size: int = 0) -> pb.PushReply:
        """`size` is the request's length on the wire, for the metrics."""
        with self._lock:
            job = self._job(request.protocol, request.job)
            outcome = self._judge(job, request)
            wanted = {job.stream(want.stream): want for want in request.wants}
            if outcome == pb.PushReply.OUTCOME_ACCEPTED:
                streams = [job.stream(message.stream) for message in request.caches]
                held = job.slot(request.slot).caches
                growth = sum(s.spec.cache_bytes for s in streams if s.spec.name not in held)
                self._admit(job.nbytes(growth) - job.nbytes())
        caches = self._decode(request, streams) if outcome == pb.PushReply.OUTCOME_ACCEPTED else {}
        with self._lock:
            now = self._now()
            # Judged again, since a repeat or a successor may have come in meanwhile.
            if outcome == pb.PushReply.OUTCOME_ACCEPTED:
                outcome = self._judge(job, request)
            if outcome == pb.PushReply.OUTCOME_ACCEPTED:
                slot = job.slot(request.slot)
                caches = slot.after(request, caches)
                growth = sum(cache.nbytes for cache in caches.values()) - slot.nbytes
                self._admit(job.nbytes(growth) - job.nbytes())
                job.accept(slot, request, caches, now)
            if seen := job.slots.get(request.slot):
                seen.seen_at, seen.report = now, copy.copy(request.report)
            if request.caches:
                self._pushes[_OUTCOMES[outcome]] += 1
            job.pushed_bytes += size
            for stream in wanted:
                stream.wanted_at = now
            reply = self._reply(job, request, outcome, now)
            urgent = request.progress.collected and outcome == pb.PushReply.OUTCOME_ACCEPTED
            if urgent or any(stream.due_at(now) <= now for stream in wanted):
                self.changed.set()
        if request.durable and self._checkpoints and outcome != pb.PushReply.OUTCOME_BEHIND:
            self._checkpoints.save(job, self._lock, request.slot)
        for stream, want in wanted.items():
            if (live := stream.live) is not None and live.version != want.version:
                rebuilt = want.HasField("built") and want.built != getattr(live, "built", 0)
                write_model(reply.models.add(), want.stream, live, with_basis=rebuilt)
        return reply

    def export(self, request: pb.ExportRequest) -> pb.ExportReply:
        with self._lock:
            job = self._job(request.protocol, request.job)
            if job.phase == pb.PHASE_DONE:
                return pb.ExportReply(result=job.result)
            if job.phase == pb.PHASE_FAILED:
                raise IncompleteError(job.failure)
            snapshot = job.snapshot()
        if job.expected_sites and not request.partial:
            lacking = snapshot.lacking or "its last step"
            raise IncompleteError(f"job {job.name!r} is not done: it waits for {lacking}")
        return pb.ExportReply(result=snapshot.solve())

    def status(self, request: pb.StatusRequest) -> pb.StatusReply:
        _check_protocol(request.protocol)
        with self._lock:
            jobs = [self._job(PROTOCOL, request.job)] if request.job else self._jobs.values()
            now = self._now()
            reply = pb.StatusReply(now=now, pushes=self._pushes, memory_limit=self.memory)
            reply.memory_bytes = self._used()
            reply.jobs.extend(status.describe(job, now) for job in jobs)
        if self._checkpoints:
            reply.checkpointed_at = self._checkpoints.saved_at
            reply.checkpoint_error = self._checkpoints.error
        return reply

    def delete(self, request: pb.DeleteRequest) -> pb.DeleteReply:
        with self._lock:
            job, now = self._job(request.protocol, request.job), self._now()
            busy = [slot for slot in job.unfinished() if now - slot.seen_at < LIVE_SECONDS]
            if busy and not job.over:
                raise ConflictError(
                    f"{busy[0].name!r} is still feeding job {job.name!r}; stop it first"
                )
        if self._checkpoints:
            self._checkpoints.remove(job)
        with self._lock:
            self._jobs.pop(job.name, None)
        log.info("deleted job %r", job.name)
        return pb.DeleteReply()

    def count_refusal(self) -> None:
        with self._lock:
            self._pushes["refused"] += 1

    def reserve(self, nbytes: int) -> None:
        """Count a message that is still arriving against the budget. A negative size frees it."""
        with self._lock:
            self._admit(nbytes)
            self._in_flight += nbytes

    def update(self) -> float:
        """Do the work that is due. Returns the seconds until more will be."""
        with self._lock:
            jobs = [job for job in self._jobs.values() if not job.over]
        soonest = math.inf
        for job in jobs:
            with self._lock:
                job.evict(self._now())
                snapshot = job.snapshot() if job.ready() else None
                streams = list(job.streams.values())
            if snapshot is not None:
                self._advance(job, snapshot.solve)
            for stream in streams:
                now = self._now()
                if not job.over and stream.due_at(now) <= now:
                    self._update(job, stream)
                soonest = min(soonest, math.inf if job.over else stream.due_at(now))
        return max(soonest - self._now(), 0)

    def save(self) -> None:
        """Write to disk whatever has changed."""
        if self._checkpoints:
            with self._lock:
                jobs = list(self._jobs.values())
            self._checkpoints.save_all(jobs, self._lock)

    def _advance(self, job: Job, solve: Callable[[], bytes]) -> None:
        try:
            result = solve()
        except Exception as error:  # one job's failure must not stop the others
            log.error("job %r failed: %r", job.name, error)
            cause = error if isinstance(error, EigenstreamError) else repr(error)
            with self._lock:
                job.phase, job.failure = pb.PHASE_FAILED, f"job {job.name!r} failed: {cause}"
            return
        with self._lock:
            job.advance(result)
        log.info("job %r is %s", job.name, "done" if job.over else "in its second pass")

    def _update(self, job: Job, stream: Stream) -> None:
        with self._lock:
            caches, clock = job.caches_of(stream.spec.name), stream.clock
            owed, stream.owed = stream.owed, 0
        error, settled = "", True
        with stream.lock, precise():
            began = time.perf_counter()  # a wait behind an export must not lengthen the rest
            try:
                settled = stream.update(caches, clock)
            except Exception as failure:  # one stream's failure must not stop the others
                error = repr(failure)
            seconds = time.perf_counter() - began
        if error and error != stream.error:
            log.error("stream %r of job %r failed to update: %s", stream.spec.name, job.name, error)
        with self._lock:
            stream.record_update(self._now(), seconds, error, 0 if settled else owed - 1)
            job.model_changes += 1

    def _job(self, protocol: int, name: str) -> Job:
        _check_protocol(protocol)
        if name not in self._jobs:
            raise NotFoundError(f"the server has no job {name[:80]!r}")
        return self._jobs[name]

    def _judge(self, job: Job, request: pb.PushRequest) -> pb.PushReply.Outcome:
        if job.over:
            return pb.PushReply.OUTCOME_REPEATED
        at_most("an epoch", request.epoch, 2**62)
        at_most("the length of a draft's id", len(request.progress.refined), 200)
        report = request.report
        if not (0 <= report.compute_seconds < math.inf and 0 <= report.network_seconds < math.inf):
            raise InputError("a report's seconds must be finite, and not negative")
        return job.slot(request.slot).judge(request)

    def _decode(self, request: pb.PushRequest, streams: list[Stream]) -> dict[str, Cache]:
        caches = {}
        for message, stream in zip(request.caches, streams, strict=True):
            try:
                cache = read_cache(message, stream.spec.settings)
            except InputError as error:
                raise type(error)(f"stream {message.stream!r}: {error}") from None
            caches[message.stream] = cache if self._device.type == "cpu" else cache.to(self._device)
        if len(caches) < len(streams):
            raise InputError("a push names one stream twice")
        return caches

    def _reply(
        self, job: Job, request: pb.PushRequest, outcome: pb.PushReply.Outcome, now: float
    ) -> pb.PushReply:
        reply = pb.PushReply(outcome=outcome, phase=job.phase, trouble=job.trouble(now))
        for name, stream in job.streams.items():
            reply.clocks[name] = stream.clock
        if job.phase == pb.PHASE_REFINE:
            reply.draft_id = job.draft_id
            reply.draft = b"" if request.draft_id == job.draft_id else job.draft
        return reply

    def _used(self) -> int:
        return self._in_flight + sum(job.nbytes() for job in self._jobs.values())

    def _admit(self, growth: int) -> None:
        if growth > 0 and growth > (free := self.memory - self._used()):
            raise LimitError(
                f"this needs {growth / 1e6:,.0f} MB of the server's memory, and only "
                f"{max(free, 0) / 1e6:,.0f} MB of its budget is free"
            )


def _check_protocol(protocol: int) -> None:
    if protocol != PROTOCOL:
        raise InputError(
            f"the client speaks protocol {protocol}, and this server speaks {PROTOCOL}"
        )
