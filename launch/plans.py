"""A fit that is ready to run, and the job that it becomes."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from eigenstream.core.errors import InputError, NotFoundError
from eigenstream.core.heads.targets import Label
from eigenstream.launch.options import Launch
from eigenstream.launch.progress import job_status
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import split_address
from eigenstream.proto.link import Link
from eigenstream.store.identity import Fingerprint
from eigenstream.store.results import Result
from eigenstream.worker.client.retry import retrying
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
    source: Callable[[], Mapping[str, str]] = dict  # what makes a model's rows, by name
    names: tuple[Label, ...] = ()  # of a multi-label head's flags
    finish: Callable[[Result], Result] = lambda result: result
    columns: tuple[str, ...] = ()  # of the features, where a table names them
    targets: tuple[str, ...] = ()  # of a regressor's outputs, likewise
    vectors: str = ""  # the name of the one column or array that holds the rows
    share: float | None = None  # of the variance, if it has no cap and so must be reached
    capped_settings: str = ""  # `settings`, as they were while such a share had a cap


def check_launch(launch: Launch) -> None:
    shared = launch.expect > 1 or launch.site
    if shared and not (launch.server and launch.job and launch.site):
        raise InputError("a job with several sites needs --server, --job, --site and --expect")
    if launch.job and not launch.server:
        raise InputError("--job names a job on a server, so it needs --server")
    if launch.server:
        split_address(launch.server)
    if math.isnan(launch.lease):
        raise InputError("--lease takes a number of seconds")


def job_config(plan: Plan, launch: Launch) -> JobConfig:
    summary = launch.summary is not None
    return JobConfig(
        job=launch.job or _job_name(plan.settings + " summary" * summary, plan.data.digest),
        data=plan.data.digest,
        site=launch.site or "main",
        sites=launch.expect,
        patience=launch.patience,
        wait=launch.wait,
        lease=launch.lease,
        shards=launch.shards,
        former_data=plan.data.former_digest,
        marks=() if launch.alone else plan.marks(),
        summary=summary,
        names=plan.names,
        columns=plan.columns,
        targets=plan.targets,
        own_server=not launch.server,
        guarded=bool(launch.server) and not launch.reveal_rare_rows,
        once_capped=bool(plan.share) and not summary,
    )


def former_jobs(plan: Plan, launch: Launch) -> list[str]:
    """The other names that this fit could have had before checkpoint format 5."""
    data = "" if launch.job or launch.summary else plan.data.former_digest
    return [
        _job_name(each, data) for each in (plan.settings, plan.capped_settings) if each and data
    ]


def resuming(link: Link, config: JobConfig, former: Sequence[str]) -> JobConfig:
    """Go on with such a job, if it is unfinished. A finished one may have had other rows."""
    for job in former:
        with suppress(NotFoundError):
            status = retrying(partial(job_status, link, job), min(FIRST_CONTACT, config.patience))
            if status.phase != pb.PHASE_DONE:
                return replace(config, job=job, data=config.former_data)
    return config


def _job_name(settings: str, data: str) -> str:
    return f"fit-{hashlib.sha256(f'{settings}{data}'.encode()).hexdigest()[:16]}"
