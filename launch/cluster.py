"""Running a task to its result: in this process, on local workers, or as one rank of torchrun."""

import hashlib
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from eigenstream.core.errors import IncompleteError, InputError, UnavailableError
from eigenstream.launch import head_words
from eigenstream.launch.console import counted, say, size
from eigenstream.launch.hosting import embedded_hub, fresh_access, tune_malloc
from eigenstream.launch.options import Launch
from eigenstream.launch.progress import job_reading, job_status, showing_progress
from eigenstream.launch.streams import heads_of
from eigenstream.launch.torchrun import Invitation, Rendezvous, under_torchrun
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access, split_address
from eigenstream.proto.link import PROTOCOL, Link
from eigenstream.store.atomic import check_writable
from eigenstream.store.identity import Fingerprint
from eigenstream.store.results import Result
from eigenstream.worker.client.uplink import retrying
from eigenstream.worker.tasks.model import CorpusTask
from eigenstream.worker.tasks.shards import JobConfig, Task, device_for, work


@dataclass(frozen=True)
class Plan:
    """A fit that is ready to run, wherever that will be."""

    task: Task
    out: Path
    settings: str  # with `data`, this names a job that was given no name
    data: Fingerprint
    shape: str  # the part of that which is the same on every machine
    rows: int | None  # that will count, unless their vectors are null
    workers: int  # the fastest number; 1 runs in this process
    read: str  # for the closing line: how many files, and which column
    note: str = ""  # and anything more, such as where the labels came from
    finish: Callable[[Result], Result] = lambda result: result


def run(plan: Plan, launch: Launch, access: Access) -> None:
    began, config = time.monotonic(), _config(plan, launch)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # saves, and cleans up
    tune_malloc()
    if under_torchrun() and launch.workers:
        raise InputError("under torchrun each rank is a worker; leave --workers out")
    ranks = Rendezvous(launch.patience) if under_torchrun() else None
    if ranks and ranks.rank:
        _follow(ranks, plan, access)
        return
    check_writable(plan.out)
    with ExitStack() as stack:
        processes = launch.workers or (plan.workers if plan.workers > 1 else 0)
        link: Link
        if launch.server:
            link, address, shared = _connect(stack, launch.server, access), launch.server, None
        else:
            link = hub = stack.enter_context(embedded_hub(plan.out, config.job))
            if ranks or processes:
                from eigenstream.server.service import listening

                far = ranks if ranks and not ranks.one_node else None
                own, shared = fresh_access(tls=far is not None)
                where = "[::]:0" if far else "127.0.0.1:0"
                address = stack.enter_context(listening(hub, where, own))
                address = f"{far.first_host}:{split_address(address)[1]}" if far else address
        total = plan.rows if config.sites == 1 else None
        with showing_progress(lambda: job_reading(link, config.job), total):
            if ranks:
                ranks.invite(Invitation(address, config, plan.shape, shared))
                work(link, plan.task, config, 0, ranks.world, device_for(ranks.local_rank))
                ranks.part()
            elif processes:
                from eigenstream.launch.local import run_workers

                run_workers(processes, address, shared or access, plan.task, config)
            else:
                work(link, plan.task, config, 0, 1, device_for(0))
        result = retrying(lambda: _finished_result(link, config.job), config.patience)
        plan.finish(result).save(plan.out)
        sent = retrying(lambda: job_status(link, config.job), config.patience).pushed_bytes
    for warning in filter(None, (result.notice, head_words.shortfall(heads_of(result)))):
        say(f"warning: {warning}")
    count = max(answer.count for answer in result.values())
    whole = None if isinstance(plan.task, CorpusTask) else total
    skipped = (
        f"skipped {counted(whole - count, 'row')} with no vector" if whole and whole > count else ""
    )
    done = f"{count:,} rows in {time.monotonic() - began:.1f} s, {size(sent)} sent"
    said = f"read {plan.read}", plan.note, skipped, done, _outcome(result), f"wrote {plan.out}"
    say("; ".join(filter(None, said)))


def fastest_workers(nbytes: int, *, seekable: bool) -> int:
    """A process costs seconds to start, so each must have gigabytes to read, and idle hardware."""
    if gpus := torch.cuda.device_count():
        return max(1, min(gpus, nbytes >> 32))
    # Matrix products use about eight cores well. Parquet is decoded on one.
    cores = torch.get_num_threads() // (8 if seekable else 1)
    return max(1, min(cores, nbytes >> (31 if seekable else 29)))


def _config(plan: Plan, launch: Launch) -> JobConfig:
    shared = launch.expect > 1 or launch.site
    if shared and not (launch.server and launch.job and launch.site):
        raise InputError("a job with several sites needs --server, --job, --site and --expect")
    if launch.job and not launch.server:
        raise InputError("--job names a job on a server, so it needs --server")
    digest = hashlib.sha256(f"{plan.settings}{plan.data.digest}".encode()).hexdigest()[:16]
    job, site = launch.job or f"fit-{digest}", launch.site or "main"
    return JobConfig(job, plan.data.digest, site, launch.expect, launch.patience, launch.wait)


def _finished_result(link: Link, job: str) -> Result:
    try:
        return Result.from_bytes(link.export(pb.ExportRequest(protocol=PROTOCOL, job=job)).result)
    except IncompleteError as error:  # the server has restarted, and is finishing the job again
        raise UnavailableError(str(error)) from None


def _connect(stack: ExitStack, address: str, access: Access) -> Link:
    from eigenstream.worker.client.remote import Remote

    return stack.enter_context(closing(Remote(address, access)))


def _follow(ranks: Rendezvous, plan: Plan, access: Access) -> None:
    invitation = ranks.await_invitation()
    if invitation.shape != plan.shape:
        raise InputError(f"rank {ranks.rank} sees {plan.shape}, but rank 0 sees {invitation.shape}")
    with ExitStack() as stack:
        link = _connect(stack, invitation.address, invitation.access or access)
        device = device_for(ranks.local_rank)
        work(link, plan.task, invitation.config, ranks.rank, ranks.world, device)
    ranks.part()


def _outcome(result: Result) -> str:
    if heads := heads_of(result):
        return head_words.outcome(heads)
    subspaces = [result.subspace(name) for name in result]
    kept = sorted(float(subspace.explained_variance_ratio.sum()) for subspace in subspaces)
    least = f"{'at least ' if subspaces[0].lower_bounds else ''}{kept[0]:.2%}"
    if len(kept) > 1:
        return f"{len(kept)} layers keep {least} to {kept[-1]:.2%} of their variance"
    return f"rank {len(subspaces[0].components)} keeps {least} of the variance"
