"""A language model's live job on a real server: its export beside the release's, and its costs.

The parts are `export`, `scaling` and `costs`. Each takes up to three minutes, and `export` 4 GB.
"""

import argparse
import io
import pickle
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import scipy.linalg

import eigenstream as es
from benchmarks import pooling_workers
from benchmarks.pooling_workers import RANK, ROWS, WIDTH, WORKERS, batches
from benchmarks.serving import server
from benchmarks.timing import duration, hardware, table
from eigenstream.core.accumulator import Batch
from eigenstream.proto import service_pb2 as pb
from eigenstream.store.malloc import tune_malloc
from eigenstream.worker.client.remote import Remote
from tests.messages import exported, opening, pushing, summary_rule
from tests.processes import finish, run, start, status_of

RELEASE, LAYERS = "6f6ac8d", 32
ROOT = Path(__file__).parent.parent


class LiveJob:
    """Every layer gets the same sketches, since making them takes far longer than solving them."""

    def __init__(self, real, link, messages, layers):
        self.real, self.link = real, link
        self._process, self._sequence = psutil.Process(real.process.pid), 0
        request = pb.OpenRequest.FromString(messages[0])
        self._pushes, self._names = messages[1:], [f"layer.{number}" for number in range(layers)]
        link.open(self._for_each_layer(request, request.streams, "name"))

    def push(self, workers, *, empty=False, **fields):
        """Returns the bytes that were sent."""
        sent, self._sequence = 0, self._sequence + 1
        for worker in workers:
            request = pb.PushRequest.FromString(self._pushes[worker % len(self._pushes)])
            self._for_each_layer(request, request.caches, "stream")
            if empty:
                request.base = self._sequence - 1
                del request.caches[:]
            request.MergeFrom(pb.PushRequest(slot=f"w{worker}", sequence=self._sequence, **fields))
            assert self.link.push(request).outcome == pb.PushReply.OUTCOME_ACCEPTED
            sent += request.ByteSize()
        return sent

    def cpu(self):
        return sum(self._process.cpu_times()[:2])

    def memory(self):
        return self._process.memory_info().rss

    def cost(self, call):
        """The seconds that a call takes, and those of CPU in the server and in any command."""

        def read():
            commands = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            return np.array([time.perf_counter(), self.cpu() + commands])

        before = read()
        call()
        return read() - before

    def _for_each_layer(self, request, entries, field):
        for _ in self._names[1:]:
            entries.append(entries[0])
        for entry, name in zip(entries, self._names, strict=True):
            setattr(entry, field, name)
        return request


@contextmanager
def live_job(messages, layers, **environment):
    """Only durable pushes are saved, so that no checkpoint runs beside what is timed."""
    with (
        server("--checkpoint-seconds", 3600, **environment) as real,
        closing(Remote(real.address)) as link,
    ):
        yield LiveJob(real, link, messages, layers)


@cache
def own_messages():
    method = summary_rule(WIDTH, RANK)
    messages = [opening(method=method)]
    for worker in range(WORKERS):
        sketch = method.accumulator()
        for rows in batches(worker):
            sketch.add(Batch(rows))
        messages.append(pushing(sketch.snapshot()))
    return [message.SerializeToString() for message in messages]


def unpack(source, folder):
    """Lay out the release's source, or else its commit, as a package. Returns its PYTHONPATH."""
    if source is None:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(source := folder / "source", filter="data")
    (package := folder / "site" / "eigenstream").mkdir(parents=True)
    packages = (source / name for name in ("core", "store", "proto", "server", "worker", "launch"))
    for path in (*(source / "api").glob("*.py"), *packages):
        (package / path.name).symlink_to(path.resolve())
    return f"{package.parent}:{source.resolve()}"


def exact_answer():
    """The rows' covariance in float64, and its leading eigenvalues."""
    scatter, total, count = np.zeros((WIDTH, WIDTH)), np.zeros(WIDTH), WORKERS * ROWS
    for worker in range(WORKERS):
        rows = np.concatenate([*batches(worker)], dtype=np.float64)
        scatter += rows.T @ rows
        total += rows.sum(0)
    covariance = (scatter - np.outer(total, total) / count) / (count - 1)
    values = scipy.linalg.eigvalsh(covariance, subset_by_index=(WIDTH - RANK, WIDTH - 1))
    return covariance, values[::-1]


def errors(result, covariance, values):
    """The excess residual, and the worst variance's error, of the last layer."""
    assert [each.count for each in result.values()] == [WORKERS * ROWS] * LAYERS
    found = result[f"layer.{LAYERS - 1}"]
    basis, total = np.linalg.qr(found.components.double().numpy().T).Q, np.trace(covariance)
    excess = (total - np.vdot(basis, covariance @ basis)) / (total - values.sum()) - 1
    return f"{excess:.1e}", f"{np.abs(found.explained_variance.numpy() / values - 1).max():.2%}"


def export(release):
    """The whole command, from its start to its file."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        old, out, lines = {"PYTHONPATH": unpack(release, folder)}, folder / "out.safetensors", []
        script = [sys.executable, "-P", pooling_workers.__file__]
        run(folder / "messages", command=script, **old).succeeded()
        answer, theirs = exact_answer(), pickle.loads((folder / "messages").read_bytes())

        def timed(label, job, environment):
            flags = ["--server", job.real.address, "--job", "job", "--out", out]
            seconds, cpu = job.cost(
                lambda: finish(start("export", *flags, **environment), 900).succeeded()
            )
            lines.append((label, seconds, cpu, *errors(es.load(out), *answer)))

        idle = {}
        for version, messages, environment in (RELEASE, theirs, old), ("now", own_messages(), {}):
            with live_job(messages, LAYERS, **environment) as job:
                job.push(range(WORKERS))
                seconds, cpu = job.cost(lambda: time.sleep(15))
                idle[version] = cpu / seconds
                timed(version, job, environment)
                if not environment:
                    timed("now, unchanged since", job, environment)
                    job.push([0])
                    timed("now, after a push", job, environment)
    (_, slow, costly, *_), title = lines[0], f"{WORKERS} workers, {LAYERS} layers, d={WIDTH}"
    table(
        f"eigenstream export: {title}, k={RANK}, {WORKERS * ROWS:,} rows",
        ["version", "time", "faster", "CPU", "less", "excess residual", "worst variance"],
        [
            (name, duration(s), f"{slow / s:.1f}×", duration(cpu), f"{costly / cpu:.1f}×", *rest)
            for name, s, cpu, *rest in lines
        ],
    )
    shares = " and ".join(f"{share:.1%} ({version})" for version, share in idle.items())
    print(f"\nBefore the export, with no model pulled, the server took {shares} of a core.")


def scaling(_):
    """The first export of each job. Workers past the sixteenth repeat the others' sketches."""
    lines, layers = [], 2
    for workers in (16, 32, 64, 128, 256):
        with live_job(own_messages(), layers) as job:
            job.push(range(workers))
            seconds, cpu = job.cost(lambda: exported(job.link)) / layers
        lines.append((workers, *map(duration, (seconds, seconds / workers, cpu, cpu / workers))))
    headings = ["workers", "time", "for each worker", "CPU", "for each worker"]
    table(f"One layer's solve, d={WIDTH}, k={RANK}", headings, lines)


def costs(_):
    """What a server spends on each summary, which is one worker's part of one layer."""
    workers, layers = 64, 8
    with live_job(own_messages(), layers) as job:
        everyone, summaries, empty, sent = range(workers), workers * layers, job.memory(), []
        job.push(everyone)
        memory, charged = job.memory() - empty, status_of(job.link).memory_bytes
        _, push = job.cost(lambda: sent.append(job.push(everyone)))
        disk, save = job.cost(lambda: job.push(everyone, empty=True, durable=True))
        _, solve = job.cost(lambda: exported(job.link))
        job.push([0])
        wants = [pb.Want(stream="layer.0")]
        _, step = job.cost(lambda: job.push([0], empty=True, wait=True, wants=wants))
    gigabytes = sent[0] / 1e9
    table(
        f"Unit costs, from {workers} workers and {layers} layers at d={WIDTH}, k={RANK}",
        ["cost", "figure"],
        [
            ("A summary on the wire", f"{sent[0] / summaries / 1e6:.2f} MB"),
            ("A summary in the server's memory", f"{memory / summaries / 1e6:.2f} MB"),
            ("A summary's share of the budget", f"{charged / summaries / 1e6:.2f} MB"),
            ("CPU for a pushed GB", duration(push / gigabytes)),
            ("CPU for a step of a pulled basis, for each summary", duration(step / workers)),
            ("CPU for a solve, for each summary", duration(solve / summaries)),
            ("CPU for a saved GB", duration(save / gigabytes)),
            ("A checkpoint's speed", f"{1e3 * gigabytes / disk:.0f} MB/s"),
        ],
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (export, scaling, costs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--release", type=Path, help=f"a checkout of {RELEASE}, in place of git's")
    arguments = parser.parse_args()
    print(hardware())
    tune_malloc()
    for part in arguments.parts or parts:
        parts[part](arguments.release)
