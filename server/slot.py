"""One shard's or live worker's place on the server."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from eigenstream.core.errors import SupersededError
from eigenstream.core.method import Contribution
from eigenstream.core.trail import Digest
from eigenstream.proto import service_pb2 as pb
from eigenstream.server.stream import Stream

LIVE_SECONDS = 10.0  # workers call about once a second, even with nothing to push


@dataclass
class Slot:
    """A worker's contributions by stream, with its place in its data and its last push's number.

    Its fields are rebound and never changed, so a shallow copy is a snapshot.
    """

    name: str
    epoch: int = 0
    sequence: int = 0
    progress: pb.Progress = field(default_factory=pb.Progress)
    contributions: Mapping[str, Contribution] = field(default_factory=dict)
    nbytes: int = 0
    report: pb.Report = field(default_factory=pb.Report)
    pushed_at: float = 0.0
    seen_at: float = 0.0
    # The rest is for a live worker.
    run: str = ""
    granted: int = 0  # the last epoch that a claim was given
    most_rows: int = 0  # that it has ever held
    trails: Mapping[str, Digest] = field(default_factory=dict)  # also of its streams `elsewhere`
    elsewhere: frozenset[str] = frozenset()  # its streams on the job's other servers
    mean_squares: Mapping[str, float] = field(default_factory=dict)  # of each stream's rows
    swamped: frozenset[str] = frozenset()  # the streams in which it has a huge row
    pinned: frozenset[str] = frozenset()  # those whose mean is the same for any rows

    @property
    def rows(self) -> int:
        """Of the stream that has the most."""
        return max((part.count for part in self.contributions.values()), default=0)

    @property
    def witness(self) -> str:
        """A stream by whose totals to know its rows: one with a trail, if any has."""
        return max(self.mean_squares, key=self.trails.__contains__, default="")

    def count(self, stream: str) -> int:
        return self.contributions[stream].count if stream in self.contributions else 0

    def judge(self, request: pb.PushRequest) -> pb.PushReply.Outcome:
        """Only a greater (epoch, sequence) is taken, and only on top of the push it builds on."""
        if request.epoch < self.epoch:
            raise SupersededError(f"another process has taken over {self.name!r}")
        held = self.sequence if request.epoch == self.epoch else 0
        if request.sequence <= held:
            return pb.PushReply.OUTCOME_REPEATED
        if request.base > held:
            return pb.PushReply.OUTCOME_BEHIND
        return pb.PushReply.OUTCOME_ACCEPTED

    def after(self, base: int, pushed: Mapping[str, Contribution]) -> dict[str, Contribution]:
        """What a push would leave in the slot. With no base it replaces everything."""
        kept = dict(self.contributions) if base else {}
        return kept | {n: kept[n].updated(new) if n in kept else new for n, new in pushed.items()}

    def write(self, message: pb.PushRequest | pb.ClaimReply, streams: Mapping[str, Stream]) -> None:
        message.progress.CopyFrom(self.progress)
        for name, contribution in self.contributions.items():
            streams[name].spec.write_contribution(cache := message.caches.add(), contribution)
            if digest := self.trails.get(name):
                cache.trail.rows, cache.trail.spans = digest.rows, digest.spans

    def rebuilding(self, streams: Mapping[str, Stream]) -> pb.PushRequest:
        """The one push that would rebuild it."""
        push = pb.PushRequest(slot=self.name, epoch=self.epoch, sequence=self.sequence)
        push.run, push.most_rows = self.run, self.most_rows
        push.pinned.extend(sorted(self.pinned))
        for name in self.elsewhere:
            trail = push.elsewhere[name]
            if digest := self.trails.get(name):
                trail.rows, trail.spans = digest.rows, digest.spans
        self.write(push, streams)
        return push
