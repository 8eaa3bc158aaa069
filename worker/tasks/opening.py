"""Opening a fit's job, and adopting what its first launch settled."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from eigenstream.core.errors import ConflictError, InputError
from eigenstream.core.merging import check_mergeable, for_merging
from eigenstream.core.sharding import follows_gradients
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.heads import write_labels
from eigenstream.proto.link import PROTOCOL, Link
from eigenstream.proto.streams import StreamSpec
from eigenstream.worker.client.retry import retrying
from eigenstream.worker.tasks.shards import FIRST_CONTACT, FORMER_CAP, JobConfig, Split, Task
from eigenstream.worker.tasks.splitting import most_shards


def propose(
    task: Task, config: JobConfig, workers: int, device: torch.device
) -> tuple[pb.OpenRequest, list[StreamSpec]]:
    """The request that opens the job, and its streams."""
    shards = config.shards or workers
    # A summary's rows are as one site's, among others that are yet to come.
    specs, second_pass = task.prepare(device, shards, config.sites + config.summary)
    if config.summary:
        specs = [_for_summary(spec) for spec in specs]
        second_pass &= not getattr(specs[0].method.settings, "exact", False)
    # Each shard's last rows would count as new, or its last gradient would stay and go stale.
    settings = specs[0].method.settings
    side_by_side = settings.half_life or follows_gradients(settings)
    if side_by_side and shards > workers:
        raise InputError("a half-life or the plain rule takes one shard a worker; drop --shards")

    def affords(count: int) -> bool:
        split = Split(specs, count, workers, device, config)
        return not (side_by_side or config.shards) and task.affords(split)

    opening = pb.OpenRequest(
        protocol=PROTOCOL,
        job=config.job,
        streams=[spec.to_message() for spec in specs],
        sites=config.sites,
        site=config.site,
        shards=shards,
        most_shards=most_shards(shards, affords, joinable=not config.own_server),
        data=config.data,
        second_pass=second_pass,
        marks=config.marks,
        summary=config.summary,
        columns=config.columns,
        targets=config.targets,
    )
    write_labels(opening.names, tuple(config.names))
    task.describe(opening)
    return opening, specs


def settle(
    link: Link, opening: pb.OpenRequest, specs: list[StreamSpec], config: JobConfig
) -> tuple[list[StreamSpec], bool]:
    """Open the job, and change `opening` to ask for just what the job has fixed.

    Returns the streams to feed, and whether the server has leases.
    """
    fixed = _open(link, opening, config)
    given = zip(specs, map(StreamSpec.from_message, fixed.streams), strict=True)
    adopted = [replace(theirs, method=own.method.adopt(theirs.method)) for own, theirs in given]
    opening.ClearField("streams")
    opening.streams.extend(spec.to_message() for spec in adopted)
    opening.shards, opening.most_shards = fixed.shards, 0
    opening.in_order, opening.joined = fixed.in_order, fixed.joined
    if fixed.HasField("second_pass"):
        opening.second_pass = fixed.second_pass
    return adopted, fixed.leases


def _for_summary(spec: StreamSpec) -> StreamSpec:
    check_mergeable(settings := spec.method.settings)
    if not isinstance(settings, SubspaceSettings):
        return spec
    return replace(spec, method=replace(spec.method, settings=for_merging(settings)))


def _open(link: Link, opening: pb.OpenRequest, config: JobConfig) -> pb.OpenReply:
    """For a job begun before checkpoint format 5, `opening` becomes the request that it had."""
    try:
        fixed = retrying(lambda: link.open(opening), min(FIRST_CONTACT, config.patience))
    except ConflictError:
        for _ in _former_openings(opening, config):
            with suppress(ConflictError):
                fixed = retrying(lambda: link.open(opening), config.patience)
                break
        else:
            raise
    if config.summary and not fixed.summary:
        raise InputError("the server is too old to keep a summary; upgrade it")
    return fixed


def _former_openings(opening: pb.OpenRequest, config: JobConfig) -> Iterator[None]:
    """Change it into each in turn."""
    if config.former_data not in ("", opening.data):
        opening.data = config.former_data
        yield
    if config.former_data and config.once_capped:
        for stream in opening.streams:
            stream.subspace.rank = min(stream.subspace.rank, FORMER_CAP)
        yield
