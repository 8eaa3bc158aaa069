"""A worker in a fit: it reads the shards that it is leased, and stays until the job is done.

It stays because another's shards may come to it, and because a server that has lost its disk needs
every shard pushed or read again.
"""

import copy
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from eigenstream.core.errors import IncompleteError, SupersededError
from eigenstream.core.sharding import fades_apart
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import Link
from eigenstream.proto.streams import StreamSpec, shard_name
from eigenstream.worker.client.slot import SlotClient
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import STEADY, Uplink
from eigenstream.worker.tasks.fading import SideBySideStream
from eigenstream.worker.tasks.leases import FixedShare, Lease
from eigenstream.worker.tasks.opening import propose, settle
from eigenstream.worker.tasks.shards import JobConfig, Shard, Task

_LONGEST_PAUSE = 0.25  # seconds between an idle worker's calls
_IN_PARTS = "the job reads the rows in %d parts, which fade side by side, and not one after another"
log = logging.getLogger("eigenstream")


def new_name() -> str:
    return secrets.token_hex(8)


def work(
    link: Link,
    task: Task,
    config: JobConfig,
    rank: int,
    world: int,
    device: torch.device,
    vouch: Callable[[], object] = tuple,
    name: str = "",
) -> None:
    """`vouch` raises if the input has changed, so that no server ever holds a blend."""
    opening, specs = propose(task, config, world, device)
    name, done = name or new_name(), False
    while not done:
        specs, leased = settle(link, opening, specs, config)
        if not rank and opening.shards > 1 and specs[0].method.settings.half_life:
            log.warning(_IN_PARTS, opening.shards)
        kind = Lease if leased else FixedShare
        lease = kind(link, opening, name, config.lease, config.patience)
        lease.next, lease.sticky = rank * opening.shards // world, task.sticky
        if isinstance(lease, FixedShare):
            lease.own = range(rank, opening.shards, world)
        with lease.kept():
            done = _Worker(link, task, config, device, vouch, opening, specs, lease).run()


@dataclass
class _Worker:
    link: Link
    task: Task
    config: JobConfig
    device: torch.device
    vouch: Callable[[], object]
    opening: pb.OpenRequest
    specs: list[StreamSpec]
    lease: Lease
    shards: dict[int, Shard] = field(default_factory=dict)  # that it has claimed, and still holds
    passes: dict[int, tuple[str, Iterator[None]]] = field(default_factory=dict)  # with their drafts

    def run(self) -> bool:
        """Returns False if the server has lost the job, and a newcomer has split it otherwise."""
        try:
            return self._see_through()
        finally:
            for index in list(self.shards):
                self._drop(index)

    def _see_through(self) -> bool:
        pause, give_up_at, config = 0.0, math.inf, self.config
        while True:
            terms = self.lease.terms if self.passes else self.lease.renew()  # not for every round
            if terms.phase == pb.PHASE_FAILED:
                raise IncompleteError(terms.trouble)
            if terms.phase == pb.PHASE_DONE or terms.shards != self.opening.shards:
                return terms.phase == pb.PHASE_DONE
            waits = terms.trouble and not (terms.due and terms.phase == pb.PHASE_COLLECT)
            give_up_at = min(give_up_at, time.monotonic() + config.wait) if waits else math.inf
            if time.monotonic() > give_up_at:
                waited = f"waited {config.wait:g} s for {terms.trouble}"
                raise IncompleteError(f"job {config.job!r} {waited}")
            worked = [self._turn(index) for index in dict.fromkeys([*self.shards, *terms.due])]
            pause = 0.0 if any(worked) else min(1.3 * pause + 0.001, _LONGEST_PAUSE)
            time.sleep(pause)

    def _turn(self, index: int) -> bool:
        """Do the shard's next piece of work. Returns whether it had any."""
        try:
            if index not in self.lease.terms.held:
                self._drop(index)
            elif index in self.lease.terms.due or index in self.passes:
                return self._advance(self.shards.get(index) or self._claim(index))
            elif index in self.shards:
                self.shards[index].uplink.check()
        except SupersededError:
            if not self.lease.moves:
                raise
            self._drop(index)
        finally:
            self.lease.pace.rest()
        return False

    def _advance(self, shard: Shard) -> bool:
        if not shard.uplink.progress.collected:
            self._free_finished()
            self.lease.next = shard.index + 1
            self.task.collect(shard)
            shard.finish()
            return True
        draft_id, steps = self.passes.pop(shard.index, ("", iter(())))
        if not draft_id:
            shard.uplink.flush()  # which brings the draft, and refills a slot that was lost
        news = shard.news
        if news.phase != pb.PHASE_REFINE or news.draft_id == shard.uplink.progress.refined:
            return False
        if draft_id != news.draft_id:
            draft_id, draft = shard.uplink.client.draft
            steps = self.task.refine(shard, draft, draft_id)
        if next(steps, False) is None:
            self.passes[shard.index] = draft_id, steps
        return True

    def _free_finished(self) -> None:
        """Unless a second pass needs them. If the server loses one, it is read again."""
        for index, shard in list(self.shards.items()):
            if shard.uplink.progress.collected and not self.opening.second_pass:
                self._drop(index)

    def _claim(self, index: int) -> Shard:
        config, opening = self.config, copy.copy(self.opening)
        opening.ClearField("streams")  # the uplink adds them
        name = shard_name(config.site, index)
        client = SlotClient(
            self.link,
            opening,
            name,
            self.vouch,
            own_server=config.own_server,
            guarded=config.guarded,
        )
        uplink = Uplink(client, STEADY, config.patience)
        for spec in self.specs:
            uplink.add(self._stream(spec))
        held = uplink.claim()
        for cache in held.caches:
            stream = uplink.streams[cache.stream]
            stream.restore(stream.spec.read_contribution(cache))
        uplink.mark(copy.copy(held.progress))
        uplink.start()
        shard = Shard(index, opening.shards, uplink, self.lease, self.device, opening.in_order)
        self.shards[index] = shard
        return shard

    def _stream(self, spec: StreamSpec) -> WorkerStream:
        apart = self.lease.moves and fades_apart(spec.method.settings, self.config.sites)
        return SideBySideStream(spec, self.opening.shards) if apart else WorkerStream(spec)

    def _drop(self, index: int) -> None:
        self.passes.pop(index, None)
        if shard := self.shards.pop(index, None):
            shard.uplink.close()
            shard.uplink.join()
