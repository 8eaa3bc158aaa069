"""One shard's or live worker's place on the server."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from eigenstream.core.errors import SupersededError
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.caches import Cache, write_cache

LIVE_SECONDS = 10.0  # workers call about once a second, even with nothing to push


@dataclass
class Slot:
    """`caches` and `progress` are rebound, never changed, so a shallow copy is a snapshot."""

    name: str
    epoch: int = 0
    sequence: int = 0
    progress: pb.Progress = field(default_factory=pb.Progress)
    caches: Mapping[str, Cache] = field(default_factory=dict)
    nbytes: int = 0
    report: pb.Report = field(default_factory=pb.Report)
    pushed_at: float = 0.0
    seen_at: float = 0.0
    changes: int = 0
    saved_changes: int = 0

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

    def after(self, request: pb.PushRequest, caches: Mapping[str, Cache]) -> dict[str, Cache]:
        """The caches that this push would leave in the slot."""
        kept = self.caches if request.base else {}
        return {
            **kept,
            **{name: kept.get(name, Cache()).updated(new) for name, new in caches.items()},
        }

    def write_caches(self, message: pb.PushRequest | pb.ClaimReply) -> None:
        message.progress.CopyFrom(self.progress)
        for stream, cache in self.caches.items():
            write_cache(message.caches.add(), stream, cache)

    def record(self) -> pb.PushRequest:
        """The one push that would rebuild the slot."""
        record = pb.PushRequest(slot=self.name, epoch=self.epoch, sequence=self.sequence)
        self.write_caches(record)
        return record
