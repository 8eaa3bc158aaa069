"""Shards under a half-life, which fade as if all were read side by side at one pace.

If each faded by the rows that came after it, a shard that moved or lagged would be read last, and
its end would outweigh the others'. So each fades by its own rows alone, that many times as fast.
"""

from dataclasses import dataclass, field, replace

from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec
from eigenstream.worker.client.stream import WorkerStream


@dataclass(frozen=True)
class _Quickened(StreamSpec):
    """A stream with a shorter half-life, which the server knows by its own."""

    whole: pb.Stream = field(kw_only=True)

    def to_message(self) -> pb.Stream:
        return self.whole


class SideBySideStream(WorkerStream):
    """One of so many shards' streams."""

    def __init__(self, spec: StreamSpec, shards: int) -> None:
        settings = replace(spec.method.settings, half_life=spec.method.settings.half_life / shards)
        method = replace(spec.method, settings=settings)
        super().__init__(_Quickened(spec.name, method, spec.layer, whole=spec.to_message()))

    @property
    def others(self) -> int:
        return 0

    @others.setter
    def others(self, rows: int) -> None:
        """Their rows are already allowed for."""
