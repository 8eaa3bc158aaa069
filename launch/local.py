"""Worker processes on this machine, which never outlive the command that started them."""

import logging
import multiprocessing
import os
import pickle
import signal
import threading
from contextlib import closing
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from eigenstream.core.errors import EigenstreamError, IncompleteError, InputError
from eigenstream.launch.console import cause_of, show_logs
from eigenstream.proto.access import Access
from eigenstream.proto.link import Link
from eigenstream.store.identity import Fingerprint
from eigenstream.store.malloc import tune_malloc
from eigenstream.worker.client.remote import Remote
from eigenstream.worker.tasks.fit_worker import new_name, work
from eigenstream.worker.tasks.leases import give_up
from eigenstream.worker.tasks.shards import JobConfig, Task, device_for

log = logging.getLogger("eigenstream")


def run_workers(
    count: int,
    link: Link,
    address: str,
    access: Access,
    task: Task,
    config: JobConfig,
    data: Fingerprint,
) -> None:
    """Return when any has seen the job end. If one reports an error, stop the rest and raise it.

    One that is killed leaves its shards to the others. None is started again, so a shard that
    kills its reader ends the command.
    """
    # A fork server imports torch once for all the workers, and has never started gRPC or CUDA.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    orders = pickle.dumps((address, access, task, config, data))  # by pipe: no token is in argv
    threads, names = max(1, torch.get_num_threads() // count), [new_name() for _ in range(count)]
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    deaths: list[str] = []
    process: BaseProcess
    try:
        for rank, name in enumerate(names):
            ours, theirs = context.Pipe(duplex=False)
            arguments = orders, rank, count, name, threads, theirs
            (process := context.Process(target=_worker, args=arguments)).start()
            theirs.close()
            running[ours] = rank, process
        while running:
            for pipe in [pipe for pipe in running if pipe in wait(list(running), 0.5)]:
                rank, process = running[pipe]
                if not (death := _hear_from(pipe, rank, process)):
                    return
                deaths.append(death)
                del running[pipe]
                if not give_up(link, config.job, config.site, names[rank]):
                    raise IncompleteError(f"{death}; run the command again to resume")
                if running:
                    log.warning("%s; the others take over its shards", death)
        rest = ", and then every other" * (count > 1)
        raise IncompleteError(f"{deaths[0]}{rest}; run the command again to resume")
    finally:
        for _, left in running.values():
            left.kill()
            left.join()
        if not config.own_server:  # so that a rerun need not wait
            give_up(link, config.job, config.site, *(names[rank] for rank, _ in running.values()))


def _hear_from(pipe: Connection, rank: int, process: BaseProcess) -> str:
    """Words for how the worker was killed, or none if the job is done."""
    try:
        failure = pipe.recv()
    except EOFError:
        process.join()
        if (code := process.exitcode or 0) < 0:
            return f"worker {rank} was killed by {signal.Signals(-code).name}"
        how = f"worker {rank} exited with {code}"
        raise IncompleteError(f"{how}; run the command again to resume") from None
    if failure is not None:
        kind, message = failure
        raise kind(message)
    return ""


def _worker(
    orders: bytes, rank: int, count: int, name: str, threads: int, pipe: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and stops us
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    tune_malloc()
    show_logs(timed=False)
    try:
        address, access, task, config, data = pickle.loads(orders)
        with closing(Remote(address, access)) as link:
            work(link, task, config, rank, count, device_for(rank), data.check, name)
    except Exception as error:
        if (cause := cause_of(error)) is None:
            raise
        kind = InputError if isinstance(error, InputError) else EigenstreamError
        pipe.send((kind, cause))
    else:
        pipe.send(None)


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
