"""The picture of a job that `eigenstream status` and the metrics both show."""

from typing import Any

from eigenstream.proto import service_pb2 as pb
from eigenstream.server.fit_job import FitJob
from eigenstream.server.job import Job
from eigenstream.server.live_job import LiveJob
from eigenstream.server.slot import LIVE_SECONDS, Slot
from eigenstream.server.stream import Stream


def describe(job: Job, now: float) -> pb.JobStatus:
    status = pb.JobStatus(
        name=job.name, phase=job.phase, trouble=job.trouble(now), pushed_bytes=job.pushed_bytes
    )
    if job.spread:
        status.spread.CopyFrom(pb.Spread(servers=job.spread.servers, place=job.spread.place))
    status.streams.extend(map(_stream, job.streams.values()))
    slots = [slot for _, slot in sorted(job.slots.items())]
    workers = [_worker(job, slot, now) for slot in slots]
    total = sum(worker.weight for worker in workers)
    for worker in workers:
        worker.weight /= total or 1
    status.workers.extend(workers)
    if isinstance(job, FitJob):
        status.moved_shards = job.moved_shards
    elif isinstance(job, LiveJob):
        outliers = job.outliers()
        for worker in status.workers:
            worker.outlier = outliers.get(worker.name, "")
        for stream in status.streams:
            stream.rows = job.rows(job.streams[stream.name])
    return status


def _stream(stream: Stream) -> pb.StreamStatus:
    figures: dict[str, Any] = stream.figures
    status = pb.StreamStatus(
        name=stream.spec.name,
        width=stream.spec.method.settings.width,
        rows=stream.clock,
        version=stream.live.version if stream.live else 0,
        **figures,
    )
    status.MergeFrom(stream.health)
    return status


def _worker(job: Job, slot: Slot, now: float) -> pb.WorkerStatus:
    status = pb.WorkerStatus(
        name=slot.name,
        pushed_at=slot.pushed_at,
        seen_at=slot.seen_at,
        live=now - slot.seen_at < LIVE_SECONDS,
        finished=job.finished(slot),
        report=slot.report,
    )
    for name, part in slot.contributions.items():
        if part.statistics:
            stream = job.streams[name]
            status.rows, status.age = part.count, max(stream.clock - part.clock, 0)
            status.twin = job.twin(slot, stream) if isinstance(job, LiveJob) else ""
            weight = part.aged(stream.clock, stream.spec.method.settings).weight
            status.weight = 0.0 if status.twin else weight
            break
    return status
