"""Worker processes on this machine, which never outlive the command that started them."""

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
from eigenstream.store.identity import Fingerprint
from eigenstream.store.malloc import tune_malloc
from eigenstream.worker.client.remote import Remote
from eigenstream.worker.tasks.shards import JobConfig, Task, device_for, work


def run_workers(
    count: int, address: str, access: Access, task: Task, config: JobConfig, data: Fingerprint
) -> None:
    """Return when all have finished. If one fails, stop the rest and raise its error."""
    # A fork server imports torch once for all the workers, and has never started gRPC or CUDA.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    orders = pickle.dumps((address, access, task, config, data))  # by pipe: no token is in argv
    threads = max(1, torch.get_num_threads() // count)
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    try:
        for rank in range(count):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_worker, args=(orders, rank, count, threads, theirs))
            process.start()
            theirs.close()
            running[ours] = rank, process
        while running:
            for pipe in [pipe for pipe in running if pipe in wait(list(running), 0.5)]:
                _hear_from(pipe, *running[pipe])
                del running[pipe]
    finally:
        for _, left in running.values():
            left.kill()
            left.join()


def _hear_from(pipe: Connection, rank: int, process: BaseProcess) -> None:
    try:
        failure = pipe.recv()
    except EOFError:
        process.join()
        code = process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        raise IncompleteError(f"worker {rank} {how}; run the command again to resume") from None
    process.join()
    if failure is not None:
        kind, message = failure
        raise kind(message)


def _worker(orders: bytes, rank: int, count: int, threads: int, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and stops us
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    tune_malloc()
    show_logs(timed=False)
    try:
        address, access, task, config, data = pickle.loads(orders)
        with closing(Remote(address, access)) as link:
            work(link, task, config, rank, count, device_for(rank), data.check)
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
