"""Running a task to its result: in this process, on local workers, or as one rank of torchrun."""

import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import torch

from eigenstream.core.errors import IncompleteError, InputError, UnavailableError
from eigenstream.launch import outcomes, summaries
from eigenstream.launch.console import counted, say, size
from eigenstream.launch.destinations import check_result_place, check_summary_place
from eigenstream.launch.hosting import embedded_hub, fresh_access
from eigenstream.launch.options import Launch
from eigenstream.launch.plans import Plan, check_launch, former_jobs, job_config, resuming
from eigenstream.launch.progress import job_reading, job_status, showing_progress
from eigenstream.launch.torchrun import Invitation, Rendezvous, under_torchrun
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access, split_address
from eigenstream.proto.link import PROTOCOL, Link
from eigenstream.store.atomic import Revision, check_not_among
from eigenstream.store.malloc import tune_malloc
from eigenstream.store.results import Result
from eigenstream.store.summaries import FitSummary
from eigenstream.worker.client.retry import retrying
from eigenstream.worker.tasks.fit_worker import work
from eigenstream.worker.tasks.model import CorpusTask
from eigenstream.worker.tasks.shards import FORMER_CAP, JobConfig, device_for


def run(plan: Plan, launch: Launch, access: Access, planned_from: int | None = None) -> None:
    """`planned_from` is the time, in nanoseconds, at which the plan began to open its files."""
    began = time.monotonic()
    check_launch(launch)
    plan.data.check_since(planned_from or time.time_ns())
    tune_malloc()
    if under_torchrun() and launch.workers:
        raise InputError("under torchrun each rank is a worker; leave --workers out")
    contents = plan.data.contents() if under_torchrun() else ""
    fit = f"{plan.settings}{plan.shape}{contents}{plan.out}{launch.job}"
    ranks = Rendezvous(launch.patience, fit) if under_torchrun() else None
    if ranks and ranks.rank:
        _follow(ranks, plan, contents, access)
        return
    out = None if plan.out == launch.summary else plan.out
    if out:
        check_result_place(out)
    config, former = job_config(plan, launch), former_jobs(plan, launch)
    if launch.summary:
        check_not_among(launch.summary, plan.data.paths)
        check_summary_place(launch.summary, config.marks if config.sites == 1 else None)
    with ExitStack() as stack:
        processes = launch.workers or (plan.workers if plan.workers > 1 else 0)
        link: Link
        if launch.server:
            link, address, shared = _connect(stack, launch.server, access), launch.server, None
        else:
            link = hub = stack.enter_context(embedded_hub(plan.out, {config.job, *former}))
            if ranks or processes:
                from eigenstream.server.service import listening

                far = ranks if ranks and not ranks.one_node else None
                own, shared = fresh_access(tls=far is not None)
                where = "[::]:0" if far else "127.0.0.1:0"
                # To drain at the end would be to wait for a stopped rank's connection.
                address = stack.enter_context(listening(hub, where, own, drain=0))
                address = f"{far.first_host}:{split_address(address)[1]}" if far else address
        config, data = resuming(link, config, former), plan.data
        total = plan.rows if config.sites == 1 else None
        with data.unchanged(), showing_progress(lambda: job_reading(link, config.job), total):
            if ranks:
                invitation = Invitation(address, config, plan.shape, contents, shared)
                with ranks.inviting(invitation, min(config.lease, config.patience)):
                    device = device_for(ranks.local_rank)
                    work(link, plan.task, config, 0, ranks.world, device, data.check)
            elif processes:
                from eigenstream.launch.local import run_workers

                run_workers(processes, link, address, shared or access, plan.task, config, data)
            else:
                work(link, plan.task, config, 0, 1, device_for(0), data.check)
        exported = retrying(lambda: _exported(link, config), config.patience)
        result = plan.finish(Result.from_bytes(exported.result))
        result = result.named(plan.columns, plan.targets, plan.vectors)
        count = max((answer.count for answer in result.values()), default=0)
        if launch.summary:
            _save_summary(summary := summaries.of_plan(exported.summary, plan), launch.summary)
            count = summary.count
        if out:
            _check_result(result, plan, launch)
            result.save(out)
        sent = retrying(lambda: job_status(link, config.job), config.patience).pushed_bytes
    null = total - count if total and not isinstance(plan.task, CorpusTask) else 0
    outcomes.warn(result)
    said = (
        f"{count:,} rows in {time.monotonic() - began:.1f} s, {size(sent)} sent",
        outcomes.quality(result) if result else "one class",
        f"read {plan.read}",
        plan.note,
        f"skipped {counted(null, 'row')} with no vector" if null > 0 else "",
        outcomes.written(plan.out, launch.summary),
    )
    say("; ".join(filter(None, said)))


def fastest_workers(nbytes: int, *, seekable: bool) -> int:
    """A process costs seconds to start, so each must have gigabytes to read, and idle hardware."""
    if gpus := torch.cuda.device_count():
        return max(1, min(gpus, nbytes >> 32))
    # Matrix products use about eight cores well. Parquet is decoded on one.
    cores = torch.get_num_threads() // (8 if seekable else 1)
    return max(1, min(cores, nbytes >> (31 if seekable else 29)))


def _check_result(result: Result, plan: Plan, launch: Launch) -> None:
    if not result:
        raise InputError("every row is of one class, so there is a summary but no head")
    again = "use another --job" if launch.job else "run the command again"
    for found in map(result.subspace, result if plan.share else ()):
        if plan.share and len(found.components) == FORMER_CAP:
            found.require(plan.share, f"the job was begun with that cap, so {again} for a new one")


def _save_summary(summary: FitSummary, path: Path) -> None:
    """Another command of the same fit may be writing it too, so a change is judged afresh."""
    while True:
        before = Revision.of(path)
        check_summary_place(path, summary.provenance.marks)
        try:
            return summary.save(path, before)
        except InputError:
            if Revision.of(path) == before:
                raise


def _exported(link: Link, config: JobConfig) -> pb.ExportReply:
    try:
        return link.export(
            pb.ExportRequest(protocol=PROTOCOL, job=config.job, summary=config.summary)
        )
    except IncompleteError as error:  # the server has restarted, and is finishing the job again
        raise UnavailableError(str(error)) from None


def _connect(stack: ExitStack, address: str, access: Access) -> Link:
    from eigenstream.worker.client.remote import Remote

    return stack.enter_context(closing(Remote(address, access)))


def _follow(ranks: Rendezvous, plan: Plan, contents: str, access: Access) -> None:
    from eigenstream.launch.followers import FollowerLink, JobDoneError

    def objection(invitation: Invitation) -> str:
        if invitation.shape != plan.shape:
            return f"rank {ranks.rank} sees {plan.shape}, but rank 0 sees {invitation.shape}"
        where = "one of its files" if len(paths := plan.data.paths) > 1 else paths[0]
        return (invitation.contents != contents) * (
            f"rank {ranks.rank} sees other contents in {where} than rank 0 does; "
            "for different data on each machine, use sites"
        )

    if (invitation := ranks.await_invitation(objection)) is None:
        return
    is_done = ranks.is_done if invitation.access else bool  # a named server outlives rank 0
    link = FollowerLink(invitation.address, invitation.access or access, is_done)
    with closing(link), plan.data.unchanged(), suppress(JobDoneError):
        device = device_for(ranks.local_rank)
        work(link, plan.task, invitation.config, ranks.rank, ranks.world, device, plan.data.check)
