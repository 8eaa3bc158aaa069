"""A fit that is ready to run, and the job that it becomes."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from eigenstream.core.errors import InputError, NotFoundError
from eigenstream.core.heads.targets import Label
from eigenstream.launch.options import Launch
from eigenstream.launch.progress import job_status
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import Link
from eigenstream.store.identity import Fingerprint
from eigenstream.store.results import Result
from eigenstream.worker.client.uplink import retrying
from eigenstream.worker.tasks.shards import FIRST_CONTACT, JobConfig, Task


@dataclass(frozen=True)
class Plan:
    """A fit that is ready to run, wherever that will be."""

    task: Task
    out: Path  # of the result or, if none is wanted, of the summary
    settings: str  # with `data`, this names a job that was given no name
    data: Fingerprint
    shape: str  # of the input, in words
    rows: int | None  # that will count, unless their vectors are null
    workers: int  # the fastest number; 1 runs in this process
    read: str  # for the closing line: how many files, and which column
    marks: Callable[[], list[int]]  # of the files that the rows come from
    note: str = ""  # anything more for that line, such as where the labels came from
    model: Callable[[], str] = str  # tells the model that makes the rows from any other
    names: tuple[Label, ...] = ()  # of a multi-label head's flags
    finish: Callable[[Result], Result] = lambda result: result
    columns: tuple[str, ...] = ()  # of the features, where a table names them
    targets: tuple[str, ...] = ()  # of a regressor's outputs, likewise


def check_launch(launch: Launch) -> None:
    shared = launch.expect > 1 or launch.site
    if shared and not (launch.server and launch.job and launch.site):
        raise InputError("a job with several sites needs --server, --job, --site and --expect")
    if launch.job and not launch.server:
        raise InputError("--job names a job on a server, so it needs --server")


def job_config(plan: Plan, launch: Launch) -> JobConfig:
    summary = launch.summary is not None
    return JobConfig(
        job=launch.job or _job_name(plan.settings + " summary" * summary, plan.data.digest),
        data=plan.data.digest,
        site=launch.site or "main",
        sites=launch.expect,
        patience=launch.patience,
        wait=launch.wait,
        former_data=plan.data.former_digest,
        marks=() if launch.alone else plan.marks(),
        summary=summary,
        names=plan.names,
    )


def former_job(plan: Plan, launch: Launch) -> str:
    """The name that this fit had before checkpoint format 5, if it could have had another."""
    data = "" if launch.job or launch.summary else plan.data.former_digest
    return data and _job_name(plan.settings, data)


def resuming(link: Link, config: JobConfig, former: str) -> JobConfig:
    """Go on with that job, if it is unfinished. A finished one may have had other rows."""
    with suppress(NotFoundError):
        ask, patience = partial(job_status, link, former), min(FIRST_CONTACT, config.patience)
        if former and retrying(ask, patience).phase != pb.PHASE_DONE:
            return replace(config, job=former, data=config.former_data)
    return config


def _job_name(settings: str, data: str) -> str:
    return f"fit-{hashlib.sha256(f'{settings}{data}'.encode()).hexdigest()[:16]}"
