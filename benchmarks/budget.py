"""A real server's peak resident memory above idle, as a share of its budget.

Usage: python -m benchmarks.budget [--only KIND] [GIGABYTES ...]

A server is filled until it refuses: a live job gains workers, and a fit takes the most shards
that it admits. Eight clients then push, pull and export at once, while it writes checkpoints.
"""

import argparse
import itertools
import math
import operator
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import NoRoomError
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Classes
from eigenstream.core.method import Contribution, Method
from eigenstream.core.subspace.gradient import Gradient
from eigenstream.core.subspace.methods import subspace_method
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.launch.hosting import slack
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import StreamSpec
from eigenstream.worker.client.remote import Remote
from eigenstream.worker.client.retry import retrying
from tests.messages import claiming, exported, opening
from tests.processes import ServerProcess, status_of, until

CLIENTS = 8


@dataclass(frozen=True)
class Workload:
    method: Method
    rows: int  # of each worker
    layers: int = 1
    classes: int = 0
    fit: bool = False


def subspace(width, rank, **options):
    return subspace_method(SubspaceOptions(rank, **options).resolve(int(width)))


def head(width, **settings):
    return HeadMethod(HeadSettings(int(width), **{"private": True} | settings))


def workloads(budget):
    """Each is of a size that lets a few workers in."""
    side = int(math.sqrt(budget / 8 / 16))  # of a matrix that takes a sixteenth of the budget
    layers, classes = max(budget // 50_000_000, 1), min(side, 4000)
    return {
        "live sketches": Workload(subspace(4096, 64, method="sketch"), 600, layers),
        "fit of sketches": Workload(subspace(4096, 64, method="sketch"), 600, layers, fit=True),
        "live gradients": Workload(subspace(4096, 64, rule="plain", step=0.1), 64, 2 * layers),
        "exact fit": Workload(subspace(side, 16, method="exact"), side + 8, fit=True),
        "live classes": Workload(head(32), classes + 40, classes=classes),
        "fit of classes": Workload(head(32), classes + 40, classes=classes, fit=True),
        "wide head": Workload(head(0.7 * side), side, classes=10),
        "cross-entropy": Workload(head(side / 4, loss="cross-entropy"), side, classes=side // 4),
        "balanced": Workload(head(side / 8, class_weight="balanced"), 8 * side, classes=40),
        "selected": Workload(head(side / 3, memory="selected"), side, classes=10),
        "sampled rows": Workload(head(side / 4, private=False), 4096, classes=side // 32),
    }


def whole_slot(job, load):
    """A serialised push, less its slot's name and its number."""
    settings, accumulator = load.method.settings, load.method.accumulator()
    rows = torch.randn(load.rows, settings.width) / torch.arange(1, settings.width + 1).sqrt()
    labels = tuple(range(load.classes))
    targets = Classes(labels, torch.arange(load.rows) % load.classes) if labels else None
    accumulator.add(Batch(rows, targets))
    plain = getattr(settings, "rule", "") == "plain"
    gradient = Gradient(load.rows, rows[: settings.rank] / 100) if plain else None
    part = Contribution(accumulator.snapshot(), gradient=gradient)
    push = pb.PushRequest(protocol=PROTOCOL, job=job)
    for name in map(str, range(load.layers)):
        StreamSpec(name, load.method).write_contribution(push.caches.add(), part)
        push.wants.add(stream=name)
    return push.SerializeToString()


def fill(link, job, load, push):
    """Returns the slots that the server has admitted."""
    request = partial(opening, job, load.method, list(map(str, range(load.layers))))
    slots = []
    if not load.fit:
        with suppress(NoRoomError):
            link.open(request())
            for name in map(str, itertools.count()):
                push(name, 1, pulling=False)
                slots.append(name)
        return slots
    classes = pb.Labels(numbers=range(load.classes))
    for shards in range(64, 0, -1):
        with suppress(NoRoomError):
            link.open(request(sites=1, site="s", shards=shards, classes=classes))
            return [f"s/{shard}" for shard in range(shards)]
    return slots


def exercise(link, job, load):
    """Run a job to its end. Returns its workers, and the bytes counted when it was full."""
    whole = whole_slot(job, load)

    def push(slot, sequence, pulling=True, epoch=2**61, **fields):
        request = pb.PushRequest(slot=slot, epoch=epoch, sequence=sequence, **fields)
        request.MergeFromString(whole)
        if not pulling:
            request.ClearField("wants")
        retrying(partial(link.push, request), 0)

    def export():
        return retrying(partial(exported, link, job, partial=True), 0)

    def together(calls):
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(operator.call, calls))

    if not (slots := fill(link, job, load, push)):
        return 0, 0
    together(partial(push, slot, 2, pulling=slot in slots[-2:], wait=True) for slot in slots)
    counted = status_of(link).memory_bytes
    if load.fit:
        together(partial(link.claim, claiming(slot, job)) for slot in slots)
    last = {"epoch": 2**62, "progress": pb.Progress(collected=True), "durable": True}
    together([export, export, *(partial(push, slot, 3, **last) for slot in slots)])
    until(lambda: status_of(link, job).jobs[0].phase != pb.PHASE_COLLECT, 600)
    assert export()["0"].count == len(slots) * load.rows
    link.delete(pb.DeleteRequest(protocol=PROTOCOL, job=job))
    return len(slots), counted


class Metered(ServerProcess):
    """A server under a budget, whose memory is measured from when it first listens."""

    def __init__(self, state, budget):
        flags = "--memory", budget / 1e9, "--device", "cpu", "--checkpoint-seconds", 0.2
        super().__init__(state, *flags)

    def start(self):
        super().start().status()
        self._idle = self._resident("VmRSS")
        return self

    def peak(self):
        """In bytes above idle, since the last call."""
        peak = self._resident("VmHWM") - self._idle
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return peak

    def _resident(self, key):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{key}:\s+(\d+)", status)[1])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("gigabytes", nargs="*", type=float, default=[0.15, 0.4])
    parser.add_argument("--only", default="", help="a pattern of the kinds of job")
    given = parser.parse_args()
    print("| Budget | Job | Workers | Counted | Peak |\n| --- | --- | --- | --- | --- |")
    for budget in (int(1e9 * each) for each in given.gigabytes):
        with (
            tempfile.TemporaryDirectory() as folder,
            Metered(Path(folder, "state"), budget) as server,
            closing(Remote(server.address)) as link,
        ):
            for kind, load in workloads(budget - slack(budget)).items():
                if re.search(given.only, kind):
                    workers, counted = exercise(link, kind, load)
                    counted += slack(budget)
                    shares = f"{counted / budget:.2f} | {server.peak() / budget:.2f}"
                    print(f"| {budget / 1e6:,.0f} MB | {kind} | {workers} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
