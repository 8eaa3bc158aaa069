"""Four independent workers on shuffled Fashion-MNIST, one of them ten times slower or not.

A sleep stands for each worker's model, so that four of them fit on any machine.
"""

import time
from contextlib import closing, suppress

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import eigenstream as es
from benchmarks import data
from benchmarks.serving import join_group, processes, server
from benchmarks.timing import hardware, table
from eigenstream.worker.client.remote import Remote
from tests.messages import exported
from tests.processes import free_port

WORKERS, RANK, BATCH, MODEL_SECONDS, SECONDS, TARGET = 4, 32, 128, 0.02, 8.0, 1e-3


def batches(rank, slow):
    pixels = torch.from_numpy(data.images()[0])
    order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(rank))
    return pixels[order].split(BATCH), MODEL_SECONDS * (10 if slow and rank == 0 else 1)


def ours(rank, slow, barrier, address, job):
    torch.set_num_threads(1)
    (rows, pause), model = batches(rank, slow), nn.Sequential(nn.Identity())
    with es.attach(model, "0", RANK, server=address, job=job) as tap:
        barrier.wait()
        began = time.time()
        for batch in rows:
            time.sleep(pause)
            model(batch)
            if time.time() > began + SECONDS:
                break
    return began, tap.counts["0"] / BATCH / SECONDS


def all_reduced(rank, slow, barrier, port, steps):
    join_group(rank, WORKERS, port)
    (rows, pause), total = batches(rank, slow), 0
    barrier.wait()
    began = time.time()
    for batch in rows[:steps]:
        time.sleep(pause)
        padded = nn.functional.pad(batch, (0, 1), value=1)
        dist.all_reduce(moments := padded.T @ padded)
        total += moments
    seconds = time.time() - began
    dist.destroy_process_group()
    return seconds


def plain_push_bytes(real, rows):
    layer = es.Projection.live(784, RANK, rule="plain", step=0.1, server=real.address, job="plain")
    layer(rows)
    layer.close()
    return real.status("plain").jobs[0].pushed_bytes


def main():
    print(hardware())
    covariance = data.covariance(data.images()[0])
    spectrum = np.linalg.eigvalsh(covariance)

    def good(components):
        return data.excess_residual(components, covariance, spectrum) <= TARGET

    # The all-reduce's answer is exact PCA of the rows so far, which can be worked out here.
    streams, moments = [batches(rank, False)[0] for rank in range(WORKERS)], 0
    for steps, parts in enumerate(zip(*streams, strict=True), 1):  # noqa: B007
        rows = np.pad(torch.cat(parts).double().numpy(), [(0, 0), (0, 1)], constant_values=1)
        moments += rows.T @ rows
        scatter = moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1]) / moments[-1, -1]
        if good(np.linalg.eigh(scatter).eigenvectors[:, -RANK:].T):
            break

    lines = []
    with (
        server(OMP_NUM_THREADS="1") as real,
        closing(Remote(real.address)) as link,
        processes(WORKERS) as (pool, barrier),
    ):
        for slow in (False, True):
            job, seen, port = f"slow={slow}", [], free_port()
            pushes = real.status().pushes["accepted"]
            running = [
                pool.submit(ours, rank, slow, barrier, real.address, job) for rank in range(WORKERS)
            ]
            while not all(run.done() for run in running):
                time.sleep(0.15)
                with suppress(es.EigenstreamError):  # no rows yet
                    found = exported(link, job)["0"].components
                    seen.append((time.time(), found, real.status(job).jobs[0].pushed_bytes))
            began, paces = zip(*(run.result() for run in running), strict=True)
            reached, _, sent = next(look for look in seen if good(look[1]))
            each = real.status(job).jobs[0].pushed_bytes / (
                real.status().pushes["accepted"] - pushes
            )
            waits = [
                pool.submit(all_reduced, rank, slow, barrier, port, steps)
                for rank in range(WORKERS)
            ]
            seconds, name = max(wait.result() for wait in waits), "one slow" if slow else "even"
            lines.append(
                (
                    name,
                    "eigenstream",
                    f"{reached - min(began):.2f} s",
                    f"{np.mean(paces[1:]):.1f}",
                    f"{each:,.0f}",
                    f"{sent / 1e6:.0f} MB",
                )
            )
            lines.append(
                (
                    name,
                    "all-reduce",
                    f"{seconds:.2f} s",
                    f"{steps / seconds:.1f}",
                    f"{4 * 785**2:,}",
                    f"{4 * 785**2 * steps * WORKERS / 1e6:.0f} MB",
                )
            )
        plain = plain_push_bytes(real, streams[0][0])
    headings = [
        "workers",
        "method",
        f"time to {TARGET}",
        "fast workers' steps a second",
        "bytes an update",
        "sent by then",
    ]
    table("Stragglers", headings, lines)
    print(f"p×d floats are {4 * 64 * 784:,} bytes.")
    print(f"A push under the plain rule is {plain:,} bytes, and k×d floats are {4 * RANK * 784:,}.")


if __name__ == "__main__":
    main()
