"""Prometheus metrics, read from the hub's status at each scrape.

Nothing is recorded on the way of a push or an update, and a series ends with its job or worker.
Prometheus keeps the label `job` for itself, so an eigenstream job is `job_name`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from eigenstream.core.errors import UnavailableError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import split_address
from eigenstream.proto.link import PROTOCOL
from eigenstream.server.hub import Hub

MAX_WORKER_SERIES = 128  # for each job; past that, the silent ones come first
MAX_STREAM_SERIES = 512

# Name: the status field, and the help text.
_SERVER = {
    "memory_used_bytes": ("memory_bytes", "Memory counted against the budget."),
    "memory_limit_bytes": ("memory_limit", "The memory budget."),
    "last_checkpoint_timestamp_seconds": ("checkpointed_at", "When all state was last on disk."),
}
_STREAM = {
    "stream_rows_total": ("rows", "Rows that the stream has taken in."),
    "stream_failed_updates_total": ("failed_updates", "Updates that raised an error."),
    "stream_last_update_timestamp_seconds": ("updated_at", "When the model last moved."),
    "subspace_orthogonality_defect": ("orthogonality_defect", "Frobenius norm of WW' - I."),
    "subspace_captured_variance_ratio": ("captured_variance", "Share of variance in the basis."),
    "subspace_reconstruction_error": ("reconstruction_error", "Squared residual of a mean row."),
    "subspace_basis_drift": ("basis_drift", "RMS move of a basis vector in the last update."),
    "head_excited_rank": ("excited_rank", "Feature directions that the memory has excited."),
    "head_smallest_singular_value": ("smallest_singular_value", "Spread of the weakest one."),
    "head_loss": ("loss", "Mean squared error, or recent cross-entropy."),
}
_WORKER = {
    "worker_rows_total": ("rows", "Rows that the worker has pushed."),
    "worker_dropped_rows_total": ("report.dropped_rows", "Non-finite rows that it left out."),
    "worker_compute_seconds_total": ("report.compute_seconds", "Its time condensing rows."),
    "worker_network_seconds_total": ("report.network_seconds", "Its time in calls to the server."),
    "worker_reconnects_total": ("report.reconnects", "Times that it regained the server."),
    "worker_last_seen_timestamp_seconds": ("seen_at", "When it last called."),
    "cache_age_rows": ("age", "Rows that the stream has taken in since this worker's cache."),
    "cache_weight_ratio": ("weight", "The cache's share of the pooled weight."),
}


def _family(name: str, text: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"eigenstream_{name}", text, labels=labels)


def _table(
    table: dict[str, tuple[str, str]],
    labels: list[str],
    rows: Sequence[tuple[list[str], pb.StatusReply | pb.StreamStatus | pb.WorkerStatus]],
) -> Iterator[Metric]:
    for name, (field, text) in table.items():
        family = _family(name, text, *labels)
        for values, status in rows:
            described = status.DESCRIPTOR.fields_by_name.get(field)
            if not (described and described.has_presence) or status.HasField(field):
                family.add_metric(values, attrgetter(field)(status))
        yield family


def _jobs(jobs: Sequence[pb.JobStatus]) -> Iterator[Metric]:
    received = _family("received_bytes_total", "Bytes pushed to the job.", "job_name")
    live = _family("live_workers", "Workers heard from in the last ten seconds.", "job_name")
    expects = _family("job_expects_rows", "1 while the job has rows to come.", "job_name")
    moved = _family("moved_shards_total", "Shards taken from a fit's workers.", "job_name")
    for job in jobs:
        moved.add_metric([job.name], job.moved_shards)
        feeding = job.phase == pb.PHASE_LIVE and not all(w.finished for w in job.workers)
        received.add_metric([job.name], job.pushed_bytes)
        live.add_metric([job.name], sum(worker.live for worker in job.workers))
        expects.add_metric([job.name], feeding or job.phase == pb.PHASE_COLLECT)
    yield from (received, live, expects, moved)


def _streams(jobs: Sequence[pb.JobStatus]) -> Iterator[Metric]:
    text, labels = "Time in updates of the model.", ["job_name", "stream"]
    shown = [([job.name, s.name], s) for job in jobs for s in job.streams[:MAX_STREAM_SERIES]]
    updates = SummaryMetricFamily("eigenstream_update_duration_seconds", text, labels=labels)
    for names, stream in shown:
        updates.add_metric(names, stream.updates, stream.update_seconds)
    yield updates
    yield from _table(_STREAM, labels, shown)


def _workers(jobs: Sequence[pb.JobStatus]) -> Iterator[Metric]:
    labels, shown = ["job_name", "worker"], []
    # These two leave out no worker, so that a query can count each once over a job's servers.
    live = _family("worker_live", "1 if it is live, or 0 if silent and unfinished.", *labels)
    outlier = _family("worker_outlier", "1 if its values swamp the other rows.", *labels, "stream")
    for job in jobs:
        for worker in job.workers:
            if worker.live or not worker.finished:
                live.add_metric([job.name, worker.name], worker.live)
            if worker.outlier:
                outlier.add_metric([job.name, worker.name, worker.outlier], 1)
        active = sorted((w for w in job.workers if not w.finished), key=attrgetter("live", "name"))
        shown += [([job.name, worker.name], worker) for worker in active[:MAX_WORKER_SERIES]]
    yield from (live, outlier)
    yield from _table(_WORKER, labels, shown)


class HubCollector(Collector):
    """Turns a hub's status into metric families."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def collect(self) -> Iterator[Metric]:
        status = self._hub.status(pb.StatusRequest(protocol=PROTOCOL))
        yield from _table(_SERVER, [], [([], status)])
        pushes = _family("pushes_total", "Pushes that carried caches, by outcome.", "outcome")
        for outcome, count in sorted(status.pushes.items()):
            pushes.add_metric([outcome], count)
        yield pushes
        for families in (_jobs, _streams, _workers):
            yield from families(status.jobs)


@contextmanager
def exporting(hub: Hub, address: str) -> Iterator[str]:
    """Serve /metrics, and yield the address with its port."""
    host, port = split_address(address)
    registry = CollectorRegistry()
    registry.register(HubCollector(hub))
    ProcessCollector(registry=registry)
    try:
        server, thread = start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise UnavailableError(f"cannot serve metrics on {address}: {error.strerror}") from error
    try:
        yield f"{host}:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
