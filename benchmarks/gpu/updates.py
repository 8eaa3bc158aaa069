"""A whole update on the server."""

import statistics

import torch

from benchmarks.gpu.common import CUDA, Figure, power_law, timed
from benchmarks.timing import duration, table
from eigenstream.core.accumulator import Batch
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import StreamSpec
from eigenstream.server.hub import Hub


def update_times(sizes, workers):
    """The seconds of each update that follows a push, from a server that is asked for its basis."""
    spec = StreamSpec("data", SummaryRule(SubspaceOptions(sizes.rank).resolve(sizes.width)))
    hub, job = Hub(device=CUDA), {"protocol": PROTOCOL, "job": "job"}
    hub.open(pb.OpenRequest(streams=[spec.to_message()], **job))
    pushes, every = [], power_law(workers * sizes.tokens, sizes.width, torch.bfloat16)
    for number, rows in enumerate(every.split(sizes.tokens)):
        epoch = hub.claim(pb.ClaimRequest(slot=str(number), **job)).epoch
        push = pb.PushRequest(slot=str(number), epoch=epoch, sequence=1, **job)
        push.wants.add(stream=spec.name)
        (accumulator := spec.method.accumulator()).add(Batch(rows))
        spec.write_contribution(push.caches.add(), Contribution(accumulator.snapshot()))
        hub.push(push)
        pushes.append(push)
    runs, warm_up = [], sizes.updates // 8 + 1
    for number in range(warm_up + sizes.updates):
        pushes[number % workers].sequence += 1
        hub.push(pushes[number % workers])
        runs.append(timed(hub.update)[0])
    stream = hub.status(pb.StatusRequest(**job)).jobs[0].streams[0]
    assert (stream.version, stream.failed_updates) == (len(runs), 0), stream  # a hub hides failures
    return runs[warm_up:]


def update(sizes):
    """An update ends with the basis on the host. Some cost more, so the target is for the mean."""
    times = {workers: update_times(sizes, workers) for workers in sizes.workers}
    measures = statistics.mean, statistics.median, max
    lines = [(n, *(duration(measure(runs)) for measure in measures)) for n, runs in times.items()]
    title = f"{sizes.updates} server updates, d={sizes.width:,}, k={sizes.rank}"
    table(title, ["workers", "mean", "median", "slowest"], lines)
    for workers, runs in times.items():
        name, mean = f"A whole server update, {workers} workers", statistics.mean(runs)
        yield Figure(name, duration(mean), "at most 200 µs", mean <= 200e-6)
