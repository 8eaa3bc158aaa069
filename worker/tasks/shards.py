"""A worker in a fit: claim its shards, collect them, refine them, and stay until the job is done.

It stays because a server that has lost its disk needs the shards pushed again.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

import torch

from eigenstream.core.errors import IncompleteError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.caches import read_cache
from eigenstream.proto.link import PROTOCOL, Link
from eigenstream.proto.streams import StreamSpec, shard_name
from eigenstream.worker.client.stream import Feed
from eigenstream.worker.client.uplink import PATIENCE, STEADY, Uplink, retrying

FIRST_CONTACT = 10.0  # seconds; a server that was never there is most likely a wrong address


@dataclass(frozen=True)
class JobConfig:
    """What every worker of one site has to agree on."""

    job: str
    data: str
    site: str = "main"
    sites: int = 1
    patience: float = PATIENCE
    wait: float = 3600.0  # seconds to wait for a site or shard that is absent


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    uplink: Uplink
    device: torch.device

    def place(self, position: int) -> None:
        self.uplink.mark(pb.Progress(position=position))

    def collected(self) -> None:
        self._milestone("")

    def refined(self, draft_id: str) -> None:
        self._milestone(draft_id)

    def step(self, feed: Feed) -> None:
        """Push now, and wait until the model has moved. The plain rule and cross-entropy do."""
        uplink, before = self.uplink, feed.live
        uplink.mark(uplink.progress)
        uplink.flush()
        before, phase, deadline = feed.live or before, uplink.phase, time.monotonic() + 1
        while feed.live is before and uplink.phase == phase and time.monotonic() < deadline:
            time.sleep(0.0003)
            uplink.flush()

    def _milestone(self, refined: str) -> None:
        position = self.uplink.progress.position
        progress = pb.Progress(position=position, collected=True, refined=refined)
        self.uplink.mark(progress, milestone=True)
        self.uplink.flush()


class Task(Protocol):
    """What a fit does with a shard."""

    def prepare(
        self, device: torch.device, shards: int, sites: int
    ) -> tuple[list[StreamSpec], bool]:
        """The streams that it feeds, and whether it makes a second pass."""

    def new_feed(self, spec: StreamSpec) -> Feed: ...

    def collect(self, shard: Shard) -> None:
        """Feed the shard's rows from its uplink's position on."""

    def refine(self, shard: Shard, draft: bytes, draft_id: str) -> Iterator[None]:
        """Make the second pass, yielding now and then so that other shards get their turn."""


def device_for(local_rank: int) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return torch.device("cpu")


def work(
    link: Link, task: Task, terms: JobConfig, rank: int, world: int, device: torch.device
) -> None:
    specs, second_pass = task.prepare(device, world, terms.sites)
    opening = pb.OpenRequest(
        protocol=PROTOCOL,
        job=terms.job,
        streams=[spec.to_message() for spec in specs],
        sites=terms.sites,
        site=terms.site,
        shards=world,
        data=terms.data,
        second_pass=second_pass,
    )
    fixed = retrying(lambda: link.open(opening), min(FIRST_CONTACT, terms.patience))
    opening.shards = fixed.shards
    del opening.streams[:]
    opening.streams.extend(fixed.streams)
    with ExitStack() as stack:
        shards = []
        for index in range(rank, fixed.shards, world):
            uplink = Uplink(link, opening, shard_name(terms.site, index), STEADY, terms.patience)
            stack.callback(uplink.join)
            stack.callback(uplink.close)
            _resume(
                uplink, [task.new_feed(StreamSpec.from_message(s)) for s in fixed.streams], device
            )
            shards.append(Shard(index, fixed.shards, uplink, device))
        for shard in shards:
            if not shard.uplink.progress.collected:
                task.collect(shard)
                shard.collected()
        if shards:
            _see_through(task, shards, terms)


def _resume(uplink: Uplink, feeds: Sequence[Feed], device: torch.device) -> None:
    for feed in feeds:
        uplink.add(feed)
    held = uplink.claim()
    for message in held.caches:
        feed = uplink.feeds[message.stream]
        feed.restore(read_cache(message, feed.spec.settings).to(device))
    uplink.mark(
        pb.Progress.FromString(held.progress.SerializeToString()), milestone=held.progress.collected
    )
    uplink.start()


def _see_through(task: Task, shards: Sequence[Shard], terms: JobConfig) -> None:
    lead, passes = shards[0].uplink, dict[int, Iterator[None]]()
    draft_id, pause, untroubled_at = "", 0.0, time.monotonic()
    while lead.phase != pb.PHASE_DONE:
        if lead.phase == pb.PHASE_FAILED:
            raise IncompleteError(lead.trouble)
        if not lead.trouble:
            untroubled_at = time.monotonic()
        elif time.monotonic() - untroubled_at > terms.wait:
            raise IncompleteError(f"job {terms.job!r} waited {terms.wait:g} s for {lead.trouble}")
        if lead.phase == pb.PHASE_REFINE and lead.draft_id != draft_id:
            draft_id = lead.draft_id
            passes = {shard.index: task.refine(shard, lead.draft, draft_id) for shard in shards}
        if passes and lead.phase == pb.PHASE_REFINE:
            passes = {index: steps for index, steps in passes.items() if next(steps, False) is None}
            pause = 0.0
        else:
            time.sleep(pause := min(1.3 * pause + 0.001, 0.25))
            lead.flush()
        for shard in shards:
            shard.uplink.check()
