"""The parts of a fit: what its workers agree on, a shard, and the task that reads one."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from eigenstream.core.devices import CPU
from eigenstream.core.heads.targets import Label
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec
from eigenstream.store.results import ROWS_STREAM
from eigenstream.worker.client.stream import WorkerStream
from eigenstream.worker.client.uplink import Uplink
from eigenstream.worker.tasks.leases import Lease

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
    lease: float  # seconds of silence after which a worker's shards move
    shards: int | None = None  # that the user asked for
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
    lease: Lease
    device: torch.device
    in_order: bool = False  # whether the site's first launch settled on consecutive parts

    @property
    def stream(self) -> WorkerStream:
        """The one stream of a fit over row files."""
        return self.uplink.streams[ROWS_STREAM]

    @property
    def news(self) -> pb.PushReply:
        return self.uplink.client.news

    def paced[T](self, steps: Iterable[T], kind: str, *, seekable: bool) -> Iterator[T]:
        """Time each step, with the caller's work on it, and stop if the shard has moved.

        Unless the input is `seekable`, the way to the first takes long on any worker, and is not
        timed. Otherwise a shard would move just as its reader got there.
        """
        pace = self.lease.pace
        if seekable:
            pace.begin(kind)
        for number, step in enumerate(steps):
            if not (number or seekable):
                pace.begin(kind)
            yield step
            pace.step()
            self.lease.check(self.index)
        pace.rest()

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


@dataclass(frozen=True)
class Split:
    """A way to cut a site's data, for a task to judge."""

    specs: Sequence[StreamSpec]  # as they were resolved for one shard a worker
    shards: int
    workers: int
    device: torch.device
    config: JobConfig


class Task(Protocol):
    """What a fit does with a shard."""

    @property
    def sticky(self) -> bool:
        """Whether a shard's second pass costs far less on the worker that made its first."""

    def describe(self, opening: pb.OpenRequest) -> None:
        """Fill in what the server should know of the site's rows."""

    def affords(self, split: Split) -> bool:
        """Whether it would be as quick, accurate and private as with one shard a worker."""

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
