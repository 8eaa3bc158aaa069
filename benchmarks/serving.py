"""A real `eigenstream serve` for the benchmarks, and worker processes that start together."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from tests.processes import ServerProcess


@contextmanager
def server(*flags, **environment):
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(Path(folder, "state"), *flags, **environment) as running,
    ):
        yield running


@contextmanager
def processes(count):
    """A pool, and a barrier for its tasks."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        yield pool, manager.Barrier(count)


def join_group(rank, world, port):
    """With more processes than cores, gloo's polling costs 8 ms a message unless they yield."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
