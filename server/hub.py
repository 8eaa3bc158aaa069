"""The server's state machine: many jobs under one lock and one memory budget.

It has no threads and no sockets. A call holds the lock only to look at or swap references, so a
push waits for no other worker's decoding, and for no update unless it asks to.
"""

import copy
import logging
import math
import operator
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import torch

from eigenstream.core.checks import at_most
from eigenstream.core.devices import CPU, load_solvers
from eigenstream.core.errors import (
    ConflictError,
    InputError,
    NotFoundError,
)
from eigenstream.core.method import Contribution
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL, without_caches
from eigenstream.proto.streams import MAX_JOBS, MAX_STREAMS, StreamSpec, check_name
from eigenstream.server import status
from eigenstream.server.budget import Budget
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.deletions import Deletions
from eigenstream.server.fit_job import FitJob
from eigenstream.server.job import Job
from eigenstream.server.live_job import LiveJob
from eigenstream.server.slot import LIVE_SECONDS
from eigenstream.server.spread import Offers, export_part
from eigenstream.server.updates import Start, Updates

log = logging.getLogger("eigenstream.server")
_OUTCOMES = {
    pb.PushReply.OUTCOME_ACCEPTED: "accepted",
    pb.PushReply.OUTCOME_REPEATED: "repeated",
    pb.PushReply.OUTCOME_BEHIND: "behind",
}


class Hub:
    """Answers the protocol's calls. Someone else calls `update` and `save` now and then."""

    def __init__(
        self,
        checkpoints: Checkpoints | None = None,
        memory: int | None = None,
        device: torch.device = CPU,
        clock: Callable[[], float] = time.time,
    ) -> None:
        load_solvers(device)
        self.budget = Budget(device, memory, lambda: list(self._jobs.values()), clock)
        self.changed = threading.Event()  # wakes the update loop
        self._checkpoints, self._device, self._now = checkpoints, device, clock
        self._lock = threading.Lock()
        self._updates, self._offers = Updates(self._lock, clock), Offers()
        self._pushes = Counter(dict.fromkeys([*_OUTCOMES.values(), "refused", "deferred"], 0))
        self._jobs = checkpoints.load(self._device, clock()) if checkpoints else {}
        for job in self._jobs.values():
            job.space = self.budget.space
        self._deletions = checkpoints.load_deletions() if checkpoints else Deletions()

    def open(self, request: pb.OpenRequest) -> pb.OpenReply:
        _check_protocol(request.protocol)
        check_name("job", request.job)
        at_most("the number of streams in a job", len(request.streams), MAX_STREAMS)
        at_most("the length of a data fingerprint", len(request.data), 200)
        specs = [StreamSpec.from_message(stream) for stream in request.streams]
        needs_streams = request.sites or not request.HasField("spread")
        if (needs_streams and not specs) or len({spec.name for spec in specs}) < len(specs):
            raise InputError("a job needs one or more streams, with distinct names")
        with self._lock:
            self._deletions.check(request.job, request.site, request.joined)
            fresh = FitJob(request) if request.sites else LiveJob(request.job)
            job = self._jobs.get(request.job, fresh)
            if new := job.name not in self._jobs:
                at_most("the number of jobs", len(self._jobs) + 1, MAX_JOBS)
            reply = job.join(request, specs, self._now(), partial(self.budget.admit, job))
            self._jobs[job.name], job.space = job, self.budget.space
            reply.joined = self._deletions.time(self._now())
        if new:
            log.info("opened job %r", job.name)
        return reply

    def lease(self, request: pb.LeaseRequest) -> pb.LeaseReply:
        with self._lock:
            if not isinstance(job := self._job(request.protocol, request.job), FitJob):
                raise InputError(f"job {job.name!r} is live, so it has no shards")
            return job.lease(request, self._now())

    def place(self, request: pb.PlaceRequest) -> pb.Spread:
        _check_protocol(request.protocol)
        with self._lock:
            job = self._jobs.get(request.job)
        return self._offers.place(request, job, self._now())

    def claim(self, request: pb.ClaimRequest) -> pb.ClaimReply:
        if isinstance(job := self._job(request.protocol, request.job), FitJob):
            job.space.keep(job.charge.messages)
        with self._lock:
            job, now = self._job(request.protocol, request.job), self._now()
            self._deletions.check_claim(job, request)
            if job.over:
                return pb.ClaimReply(progress=pb.Progress(collected=True))
            slot, reply = job.claim(request, now)
        if isinstance(job, FitJob):
            slot.write(reply, job.streams)
        elif self._checkpoints:
            self._checkpoints.save_arrival(job, self._lock, slot.name)
        return reply

    def push(self, request: pb.PushRequest, size: int = 0) -> pb.PushReply:
        """`size` is the request's length on the wire, for the metrics."""
        return self.take(request, {}, size)

    def take(
        self, request: pb.PushRequest, handed: Mapping[str, Contribution], size: int = 0
    ) -> pb.PushReply:
        """A push that only names the contributions that a worker in this process hands over."""
        return self.receive(request, handed, size)()

    def receive(
        self, request: pb.PushRequest, handed: Mapping[str, Contribution], size: int
    ) -> Callable[[], pb.PushReply]:
        """Take a push in. Returns the call that answers it, which may wait but holds little."""
        with self._lock:
            self._deletions.check_push(self._jobs.get(request.job), request)
            job = self._job(request.protocol, request.job)
            outcome = self._judge(job, request)
            wanted = [job.stream(want.stream) for want in request.wants]
        accepting = outcome == pb.PushReply.OUTCOME_ACCEPTED
        pushed = job.decode(request, self._device, handed) if accepting else {}
        with self._lock:
            now = self._now()
            # Judged again, since a repeat or a successor may have come in meanwhile.
            self._deletions.check_push(self._jobs.get(request.job), request)
            outcome = self._judge(job, request) if accepting else outcome
            if accepting := outcome == pb.PushReply.OUTCOME_ACCEPTED:
                job.accept(request, pushed, now, partial(self.budget.admit, job))
            if seen := job.slots.get(request.slot):
                seen.seen_at, seen.report = now, copy.copy(request.report)
            self._pushes[_OUTCOMES[outcome]] += bool(request.caches)
            job.pushed_bytes += size
            for stream in wanted:
                stream.wanted_at = now
            due = not request.wait and any(stream.due_at(now) <= now for stream in wanted)
            if due or (accepting and request.progress.collected):
                self.changed.set()
        return partial(self._answer, job, without_caches(request), outcome)

    def _answer(
        self, job: Job, request: pb.PushRequest, outcome: pb.PushReply.Outcome
    ) -> pb.PushReply:
        if self._checkpoints and outcome != pb.PushReply.OUTCOME_BEHIND:
            accepting = outcome == pb.PushReply.OUTCOME_ACCEPTED
            # A fit hears of a full disk now, and not once it has read all its rows.
            doomed = accepting and self._checkpoints.full and isinstance(job, FitJob)
            if request.durable or doomed:
                self._checkpoints.save(job, self._lock, request.slot)
        wanted = {job.stream(want.stream): want for want in request.wants}
        for stream in wanted if request.wait else ():
            self._updates.step(job, stream, settling=False)
        job.space.keep(job.room_to_reply(request))
        with self._lock:
            job.inform(reply := pb.PushReply(outcome=outcome), request, self._now())
        for stream, want in wanted.items():
            if (live := stream.live) is not None and live.version != want.version:
                stream.spec.write_model(reply.models.add(), live, want)
        return reply

    def export(self, request: pb.ExportRequest) -> pb.ExportReply:
        reply = pb.ExportReply()
        self.budget.space.keep(self._job(request.protocol, request.job).room_to_compute)
        with self._lock:
            if isinstance(job := self._job(request.protocol, request.job), FitJob):
                job.begin_export(request, reply)
            elif isinstance(job, LiveJob):
                job.begin_export(reply)
        export_part(job, request, reply, self._updates.solve)
        return reply

    def status(self, request: pb.StatusRequest) -> pb.StatusReply:
        _check_protocol(request.protocol)
        with self._lock:
            jobs = [self._job(PROTOCOL, request.job)] if request.job else self._jobs.values()
            now = self._now()
            reply = pb.StatusReply(now=now, pushes=self._pushes, memory_limit=self.budget.limit)
            reply.memory_bytes = self.budget.used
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
            if request.check_only:
                return pb.DeleteReply(spread=job.spread)
            self._deletions.add(job, now)
        self._remove(job)
        return pb.DeleteReply(spread=job.spread)

    def delete_site(self, request: pb.DeleteRequest) -> pb.DeleteReply:
        with self._lock:
            job, now = self._job(request.protocol, request.job), self._now()
            self._deletions.drop(job, request.site, now)
            empty = isinstance(job, FitJob) and not job.sites
        self.changed.set()
        log.info("deleted %r from job %r", request.site, job.name)
        if empty:
            self._remove(job)
        elif self._checkpoints:
            self._checkpoints.save_without_site(job, self._lock)
            self._checkpoints.save_deletions(self._deletions, self._lock)
        return pb.DeleteReply(spread=job.spread)

    def count_refusal(self, *, passing: bool) -> None:
        with self._lock:
            self._pushes["deferred" if passing else "refused"] += 1

    def admit_message(self, length: int) -> int:
        """The working space that a message needs, unless the budget cannot bear that."""
        with self._lock:
            return self.budget.admit_message(length)

    def update(self, start: Start = operator.call) -> float:
        """Do the work that is due, or have `start` do it. Returns the seconds until more is."""
        with self._lock:
            jobs = [job for job in self._jobs.values() if not job.over]
        return self._updates.run_due(jobs, start)

    def save(self, *, paced: bool = False) -> None:
        """Write to disk whatever has changed. If `paced`, a large job may wait for a later call."""
        if self._checkpoints:
            with self._lock:
                jobs = list(self._jobs.values())
            self._checkpoints.save_deletions(self._deletions, self._lock)
            self._checkpoints.save_all(jobs, self._lock, paced=paced)

    def _remove(self, job: Job) -> None:
        if self._checkpoints:
            self._checkpoints.remove(job)  # first, since that may be what makes room on the disk
        with self._lock:
            self._jobs.pop(job.name, None)
        if self._checkpoints:
            self._checkpoints.save_deletions(self._deletions, self._lock)
        log.info("deleted job %r", job.name)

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


def _check_protocol(protocol: int) -> None:
    if protocol != PROTOCOL:
        raise InputError(
            f"the client speaks protocol {protocol}, and this server speaks {PROTOCOL}"
        )
