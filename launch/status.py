"""The `status` command. It needs no torch, so it answers quickly."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from shlex import quote
from typing import Any

from google.protobuf.message import Message
from rich.console import Console, Group, RenderableType
from rich.live import Live

from eigenstream.core.checks import listed
from eigenstream.core.errors import UnavailableError
from eigenstream.launch.console import size
from eigenstream.launch.overview import Overview, SeenJob
from eigenstream.launch.tables import line, table
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.proto.link import PROTOCOL
from eigenstream.worker.client.servers import Servers

_SHOWN = 24  # rows of each table; --json has them all


def show_status(addresses: str, access: Access, job: str, *, watch: bool, as_json: bool) -> None:
    """It shows the servers that answer, and then fails if any did not."""
    request = pb.StatusRequest(protocol=PROTOCOL, job=job)
    with closing(Servers(addresses, access)) as servers:

        def look() -> Overview:
            return Overview.of(servers.ask(lambda link: link.status(request)))

        overview = look()
        if as_json:
            print(json.dumps(_document(overview)), flush=True)
            while watch:
                time.sleep(1)
                print(json.dumps(_document(look())), flush=True)
        elif not watch:
            Console().print(picture(overview))
        else:
            with Live(picture(overview)) as live:
                while True:
                    time.sleep(1)
                    try:
                        live.update(picture(look()))
                    except UnavailableError as error:
                        live.update(line(str(error), "red"))
    if overview.errors:
        raise UnavailableError(f"no status from {', '.join(overview.errors)}")


def picture(overview: Overview) -> RenderableType:
    parts: list[RenderableType] = []
    several = len(overview.replies) + len(overview.errors) > 1
    for address, reply in overview.replies.items():
        parts += _server(reply, f"{address}: " * several)
    parts += [line(f"{address}: {error}", "red") for address, error in overview.errors.items()]
    for job in overview.jobs:
        parts += _job(job, overview.now)
    return Group(*parts) if overview.jobs else Group(*parts, line("no jobs"))


def _server(status: pb.StatusReply, name: str) -> Iterator[RenderableType]:
    pushes = ", ".join(f"{count:,} {kind}" for kind, count in sorted(status.pushes.items()))
    facts = f"memory {size(status.memory_bytes)} of {size(status.memory_limit)}; pushes: {pushes}"
    if status.HasField("checkpointed_at"):
        facts += f"; saved {status.now - status.checkpointed_at:.0f} s ago"
    yield line(name + facts)
    if status.checkpoint_error:
        yield line(name + status.checkpoint_error, "red")


def _job(seen: SeenJob, now: float) -> Iterator[RenderableType]:
    job = seen.status
    live = sum(worker.live and not worker.finished for worker in job.workers)
    yield line("")
    facts = f"{_phase(job.phase)}, {live} live, {size(job.pushed_bytes)} received"
    yield line(f"{job.name}: {facts}", "bold")
    if seen.unseen:
        yield line(f"this leaves out its streams on {', '.join(seen.unseen)}", "red")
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
    for worker in job.workers:
        if worker.outlier:
            words = f"{worker.name} has values that swamp the other rows of {worker.outlier}"
            yield line(f"{words}; remove it with delete --site {quote(worker.name)}", "red")
    silent = [worker.name for worker in job.workers if not (worker.finished or worker.live)]
    if silent and job.phase == pb.PHASE_LIVE:
        yield line(f"{listed(silent)} never finished, so some rows may be missing", "red")


def _seen(worker: pb.WorkerStatus, now: float) -> str:
    state = ", finished" if worker.finished else "" if worker.live else ", silent"
    twin = f", repeats {worker.twin}" if worker.twin else ""
    return f"{now - worker.seen_at:.0f} s ago{state}{twin}"


def _phase(phase: pb.Phase) -> str:
    return pb.Phase.Name(phase).removeprefix("PHASE_").lower()


def _document(overview: Overview) -> dict[str, Any]:
    """As for one server that held all the jobs, with each server's own figures under `servers`."""
    document: dict[str, Any] = _plain(overview.total())
    for seen in overview.jobs:
        document["jobs"].append(_plain(seen.status) | {"unseen_servers": seen.unseen})
    answered = {address: _plain(reply) for address, reply in overview.replies.items()}
    for figures in answered.values():
        jobs = figures["jobs"]
        figures["jobs"] = {job["name"]: [s["name"] for s in job["streams"]] for job in jobs}
    failed = {address: {"error": str(error)} for address, error in overview.errors.items()}
    return document | {"servers": answered | failed}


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
