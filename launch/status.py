"""The `status` command. It needs no torch, so it answers quickly."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from google.protobuf.message import Message
from rich.console import Console, Group, RenderableType
from rich.live import Live

from eigenstream.core.errors import UnavailableError
from eigenstream.launch.console import size
from eigenstream.launch.tables import line, table
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.proto.link import PROTOCOL
from eigenstream.worker.client.remote import Remote

_SHOWN = 24  # rows of each table; --json has them all


def show_status(address: str, access: Access, job: str, *, watch: bool, as_json: bool) -> None:
    request = pb.StatusRequest(protocol=PROTOCOL, job=job)
    with closing(Remote(address, access)) as link:
        status = link.status(request)
        if as_json:
            print(json.dumps(_plain(status)), flush=True)
            while watch:
                time.sleep(1)
                print(json.dumps(_plain(link.status(request))), flush=True)
        elif not watch:
            Console().print(picture(status))
        else:
            with Live(picture(status)) as live:
                while True:
                    time.sleep(1)
                    try:
                        live.update(picture(link.status(request)))
                    except UnavailableError as error:
                        live.update(line(str(error), "red"))


def picture(status: pb.StatusReply) -> RenderableType:
    pushes = ", ".join(f"{count:,} {name}" for name, count in sorted(status.pushes.items()))
    facts = f"memory {size(status.memory_bytes)} of {size(status.memory_limit)}; pushes: {pushes}"
    if status.HasField("checkpointed_at"):
        facts += f"; saved {status.now - status.checkpointed_at:.0f} s ago"
    parts: list[RenderableType] = [line(facts)]
    if status.checkpoint_error:
        parts.append(line(status.checkpoint_error, "red"))
    for job in status.jobs:
        parts += _job(job, status.now)
    return Group(*parts) if status.jobs else Group(*parts, line("no jobs"))


def _job(job: pb.JobStatus, now: float) -> Iterator[RenderableType]:
    live = sum(worker.live for worker in job.workers)
    yield line("")
    facts = f"{_phase(job.phase)}, {live} live, {size(job.pushed_bytes)} received"
    yield line(f"{job.name}: {facts}", "bold")
    if job.trouble:
        failed = job.phase == pb.PHASE_FAILED
        yield line(job.trouble if failed else f"waiting for {job.trouble}", "red")
    subspaces = [
        [s.name, f"{s.rows:,}", f"{s.rank}/{s.width}", s.version, f"{s.captured_variance:.2%}",
         f"{s.basis_drift:.1e}", f"{s.orthogonality_defect:.0e}"]
        for s in job.streams if s.HasField("rank")
    ]  # fmt: skip
    heads = [
        [s.name, f"{s.rows:,}", f"{s.excited_rank}/{s.width}", s.version,
         f"{s.smallest_singular_value:.3g}", f"{s.loss:.4g}"]
        for s in job.streams if not s.HasField("rank")
    ]  # fmt: skip
    workers = [
        [w.name, f"{w.rows:,}", f"{w.age:,}", f"{w.weight:.0%}", w.report.dropped_rows,
         _seen(w, now)]
        for w in sorted(job.workers, key=lambda worker: (worker.finished, worker.live, -worker.age))
    ]  # fmt: skip
    for headings, rows in (
        (["subspace", "rows", "rank", "version", "captured", "drift", "defect"], subspaces),
        (["head", "rows", "excited", "version", "weakest", "loss"], heads),
        (["worker", "rows", "age", "weight", "dropped", "seen"], workers),
    ):
        if rows:
            yield table(headings, rows[:_SHOWN])
        if len(rows) > _SHOWN:
            yield line(f"and {len(rows) - _SHOWN} more")
    yield from (line(f"{s.name}: {s.error}", "red") for s in job.streams if s.error)


def _seen(worker: pb.WorkerStatus, now: float) -> str:
    state = ", finished" if worker.finished else "" if worker.live else ", silent"
    return f"{now - worker.seen_at:.0f} s ago{state}"


def _phase(phase: pb.Phase) -> str:
    return pb.Phase.Name(phase).removeprefix("PHASE_").lower()


def _plain(value: Any) -> Any:
    """A message as JSON values. Protobuf's own mapping would turn every count into a string."""
    if isinstance(value, Message):
        fields = value.DESCRIPTOR.fields
        names = [f.name for f in fields if not f.has_presence or value.HasField(f.name)]
        found = {name: getattr(value, name) for name in names}
        return {
            key: _phase(item) if key == "phase" else _plain(item) for key, item in found.items()
        }
    if isinstance(value, str | int | float):
        return value
    return dict(value) if hasattr(value, "items") else [_plain(item) for item in value]
