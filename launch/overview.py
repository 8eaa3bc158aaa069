"""Several servers' statuses as one: the parts of each spread job joined, and on one clock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from google.protobuf.message import Message

from eigenstream.core.errors import EigenstreamError
from eigenstream.proto import service_pb2 as pb
from eigenstream.worker.client.servers import Outcome, failures, replies_among


@dataclass(frozen=True)
class SeenJob:
    status: pb.JobStatus
    unseen: list[str]  # those of its servers whose part is not in the status


@dataclass(frozen=True)
class Overview:
    replies: Mapping[str, pb.StatusReply]  # by address, like the next
    errors: Mapping[str, EigenstreamError]
    jobs: Sequence[SeenJob]
    now: float

    @classmethod
    def of(cls, outcomes: Mapping[str, Outcome[pb.StatusReply]]) -> Overview:
        """Raises if no server gave a status."""
        replies = replies_among(outcomes)
        now = next(iter(replies.values())).now
        parts: dict[tuple[str, ...], dict[int, pb.JobStatus]] = {}
        for address, reply in replies.items():
            _shift(reply, now - reply.now)
            for job in reply.jobs:
                key = job.name, *(job.spread.servers or [address])
                parts.setdefault(key, {})[job.spread.place] = job
        return cls(replies, failures(outcomes), list(map(_job, parts.values())), now)

    def total(self) -> pb.StatusReply:
        """The servers' own figures together, without their jobs."""
        replies = self.replies.values()
        pushes = Counter[str]()
        for reply in replies:
            pushes.update(reply.pushes)
        saved = [reply.checkpointed_at for reply in replies if reply.HasField("checkpointed_at")]
        return pb.StatusReply(
            now=self.now,
            pushes=pushes,
            memory_bytes=sum(reply.memory_bytes for reply in replies),
            memory_limit=sum(reply.memory_limit for reply in replies),
            checkpointed_at=min(saved, default=None),
            checkpoint_error="; ".join(filter(None, (r.checkpoint_error for r in replies))),
        )


def _shift(reply: pb.StatusReply, seconds: float) -> None:
    """Move its times to another server's clock. Zero stands for never."""
    timed: list[tuple[Message, str]] = [(reply, "now"), (reply, "checkpointed_at")]
    for job in reply.jobs:
        timed += [(stream, "updated_at") for stream in job.streams]
        timed += [(worker, name) for worker in job.workers for name in ("pushed_at", "seen_at")]
    for message, name in timed:
        if moment := getattr(message, name):
            setattr(message, name, moment + seconds)


def _job(parts: Mapping[int, pb.JobStatus]) -> SeenJob:
    first = next(iter(parts.values()))
    slots: dict[str, list[pb.WorkerStatus]] = {}
    for part in parts.values():
        for worker in part.workers:
            slots.setdefault(worker.name, []).append(worker)
    status = pb.JobStatus(
        name=first.name,
        phase=first.phase,
        trouble=first.trouble,
        pushed_bytes=sum(part.pushed_bytes for part in parts.values()),
        streams=[stream for part in parts.values() for stream in part.streams],
        workers=[_worker(slots[name]) for name in sorted(slots)],
    )
    return SeenJob(
        status, [s for place, s in enumerate(first.spread.servers) if place not in parts]
    )


def _worker(slots: Sequence[pb.WorkerStatus]) -> pb.WorkerStatus:
    """One worker, from its slot on each server. Its rows are those of the first that has any."""
    status = pb.WorkerStatus()
    status.CopyFrom(next((slot for slot in slots if slot.rows), slots[0]))
    status.live = any(slot.live for slot in slots)
    status.finished = all(slot.finished for slot in slots)
    for name in ("pushed_at", "seen_at", "twin", "outlier"):
        setattr(status, name, max(getattr(slot, name) for slot in slots))
    for name in pb.Report.DESCRIPTOR.fields_by_name:
        setattr(status.report, name, sum(getattr(slot.report, name) for slot in slots))
    return status
