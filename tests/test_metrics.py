"""What a scrape says of workers and shards. tests/deployment has the queries, on Prometheus."""

from types import SimpleNamespace

from eigenstream.proto import service_pb2 as pb
from eigenstream.server.metrics import MAX_WORKER_SERIES, HubCollector


def scraped(job, name, label):
    hub = SimpleNamespace(status=lambda _: pb.StatusReply(jobs=[job]))
    samples = [sample for family in HubCollector(hub).collect() for sample in family.samples]
    return {s.labels[label]: s.value for s in samples if s.name == f"eigenstream_{name}"}


def test_a_crowded_job_still_names_every_live_silent_and_outlying_worker():
    crowd = [pb.WorkerStatus(name=f"w{i}", live=True) for i in range(MAX_WORKER_SERIES + 1)]
    others = pb.WorkerStatus(name="x"), pb.WorkerStatus(name="y", finished=True, outlier="layer")
    job = pb.JobStatus(name="job", workers=[*crowd, *others])
    assert scraped(job, "worker_live", "worker") == {each.name: 1 for each in crowd} | {"x": 0}
    assert scraped(job, "worker_outlier", "worker") == {"y": 1}
    detailed = scraped(job, "worker_rows_total", "worker")
    assert (len(detailed), "x" in detailed) == (MAX_WORKER_SERIES, True)


def test_moved_shards_are_counted():
    job = pb.JobStatus(name="job", moved_shards=3)
    assert scraped(job, "moved_shards_total", "job_name") == {"job": 3}
