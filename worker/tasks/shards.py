"""A worker in a fit: claim its shards, collect them, refine them, and stay until the job is done.

It stays because a server that has lost its disk needs the shards pushed again.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from eigenstream.core.devices import CPU
from eigenstream.core.errors import ConflictError, IncompleteError, InputError
from eigenstream.core.heads.targets import Label
from eigenstream.core.merging import check_mergeable, for_merging
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.heads import write_labels
from eigenstream.proto.link import PROTOCOL, Link
from eigenstream.proto.streams import StreamSpec, shard_name
from eigenstream.store.results import ROWS_STREAM
from eigenstream.worker.client.slot import SlotClient
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import STEADY, Uplink, retrying

# A worker in the server's own process would starve the other workers' calls of the GIL. Their
# gradients would then go stale.
_TURN = 0.0003  # seconds
FIRST_CONTACT = 10.0  # seconds; a server that was never there is most likely a wrong address
FORMER_CAP = 256  # on the components of a share of the variance, before checkpoint format 5


@dataclass(frozen=True)
class JobConfig:
    """What every worker of one site has to agree on."""

    job: str
    data: str
    site: str
    sites: int
    patience: float  # seconds without the server before giving up
    wait: float  # seconds to wait for a site or shard that is absent
    former_data: str = ""  # `data` as it was before checkpoint format 5, for a job begun then
    marks: Sequence[int] = ()  # of the site's files, where other rows may join them
    summary: bool = False
    names: Sequence[Label] = ()  # of a multi-label head's flags
    columns: Sequence[str] = ()
    targets: Sequence[str] = ()
    once_capped: bool = False  # whether a job begun before format 5 would have had `FORMER_CAP`
    own_server: bool = False  # whether the command started the server for itself
    guarded: bool = False  # whether to keep statistics that give a row away from the server


@dataclass(frozen=True)
class Shard:
    """Part `index` of `count` of a site's data, with the uplink to its slot."""

    index: int
    count: int
    uplink: Uplink
    device: torch.device
    in_order: bool = False  # whether the site's first launch settled on consecutive parts

    @property
    def stream(self) -> WorkerStream:
        """The one stream of a fit over row files."""
        return self.uplink.streams[ROWS_STREAM]

    @property
    def news(self) -> pb.PushReply:
        return self.uplink.client.news

    def place(self, position: int) -> None:
        """Say that what has been published is the shard's rows up to this position."""
        self.uplink.mark(pb.Progress(position=position))

    def finish(self, draft_id: str = "") -> None:
        """End the first pass or, given its draft, the second. Returns once that is on disk."""
        position = self.uplink.progress.position
        self.uplink.mark(pb.Progress(position=position, collected=True, refined=draft_id))
        self.uplink.flush()

    def exchange(self) -> None:
        """Push what is published now, and pull the model that includes it."""
        self.uplink.remark()
        self.uplink.flush(wait=True)

    def step(self) -> None:
        """Push a gradient now, and pull the model that it has moved."""
        stream, phase, deadline = self.stream, self.news.phase, time.monotonic() + 1
        before, stream.pulls = stream.live, True
        while stream.live is before and self.news.phase == phase and time.monotonic() < deadline:
            self.exchange()
            time.sleep(_TURN)


class Task(Protocol):
    """What a fit does with a shard."""

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        """The streams that it feeds, and whether it makes a second pass."""

    def collect(self, shard: Shard) -> None:
        """Feed the shard's rows from its uplink's position on."""

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """Make the second pass, yielding now and then so that other shards get their turn."""


def device_for(local_rank: int) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return CPU


def work(
    link: Link,
    task: Task,
    config: JobConfig,
    rank: int,
    world: int,
    device: torch.device,
    vouch: Callable[[], object] = tuple,
) -> None:
    """`vouch` raises if the input has changed, so that no server ever holds a blend."""
    # A summary's rows are as one site's, among others that are yet to come.
    specs, second_pass = task.prepare(device, world, config.sites + config.summary)
    if config.summary:
        specs = [_for_summary(spec) for spec in specs]
        second_pass &= not getattr(specs[0].method.settings, "exact", False)
    opening = pb.OpenRequest(
        protocol=PROTOCOL,
        job=config.job,
        streams=[spec.to_message() for spec in specs],
        sites=config.sites,
        site=config.site,
        shards=world,
        data=config.data,
        second_pass=second_pass,
        marks=config.marks,
        summary=config.summary,
        columns=config.columns,
        targets=config.targets,
        in_order=getattr(task, "in_order", False),
    )
    write_labels(opening.names, tuple(config.names))
    fixed = _open(link, opening, config)
    # From here on, ask for what the job's first launch resolved. Its uplinks add the streams.
    opening.ClearField("streams")
    opening.shards, opening.in_order = fixed.shards, fixed.in_order
    opening.second_pass = fixed.second_pass if fixed.HasField("second_pass") else second_pass
    given = zip(specs, map(StreamSpec.from_message, fixed.streams), strict=True)
    adopted = [replace(theirs, method=own.method.adopt(theirs.method)) for own, theirs in given]
    with ExitStack() as stack:
        shards = []
        for index in range(rank, fixed.shards, world):
            name = shard_name(config.site, index)
            client = SlotClient(
                link, opening, name, vouch, own_server=config.own_server, guarded=config.guarded
            )
            uplink = Uplink(client, STEADY, config.patience)
            stack.callback(uplink.join)
            stack.callback(uplink.close)
            _resume(uplink, adopted)
            shards.append(Shard(index, fixed.shards, uplink, device, fixed.in_order))
        for shard in shards:
            if not shard.uplink.progress.collected:
                task.collect(shard)
                shard.finish()
        if shards:
            _see_through(task, shards, config)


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


def _resume(uplink: Uplink, specs: Sequence[StreamSpec]) -> None:
    for spec in specs:
        uplink.add(WorkerStream(spec))
    held = uplink.claim()
    for cache in held.caches:
        stream = uplink.streams[cache.stream]
        stream.restore(stream.spec.read_contribution(cache))
    uplink.mark(copy.copy(held.progress))
    uplink.start()


def _see_through(task: Task, shards: Sequence[Shard], config: JobConfig) -> None:
    passes, draft_id = dict[int, Iterator[None]](), ""
    pause, give_up_at = 0.0, math.inf
    while (news := shards[0].news).phase != pb.PHASE_DONE:
        if news.phase == pb.PHASE_FAILED:
            raise IncompleteError(news.trouble)
        give_up_at = min(give_up_at, time.monotonic() + config.wait) if news.trouble else math.inf
        if time.monotonic() > give_up_at:
            raise IncompleteError(f"job {config.job!r} waited {config.wait:g} s for {news.trouble}")
        if news.phase == pb.PHASE_REFINE and news.draft_id != draft_id:
            draft_id, draft = shards[0].uplink.client.draft
            passes = {shard.index: task.refine(shard, draft, draft_id) for shard in shards}
        if passes and news.phase == pb.PHASE_REFINE:
            passes = {index: steps for index, steps in passes.items() if next(steps, False) is None}
            pause = 0.0
        else:
            time.sleep(pause := min(1.3 * pause + 0.001, 0.25))
            shards[0].uplink.flush()
        for shard in shards:
            shard.uplink.check()
