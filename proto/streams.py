"""A stream's description, the table of encodings, and the limits that both ends keep."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError
from eigenstream.core.method import Contribution, Method
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.encoding import MAX_COUNT, Encoding
from eigenstream.proto.heads import HeadEncoding
from eigenstream.proto.subspaces import SubspaceEncoding

MAX_NAME = 200
MAX_LAYER = 16_384  # characters that describe one, with the token ids that it skips
MAX_JOBS = 256
MAX_STREAMS = 8_192
MAX_SLOTS = 4_096
MAX_SLOT_BYTES = 2_000_000_000  # protobuf stops at 2 GiB

# By `Method.kind`. An entry here is all that the workers and the server need of a new method.
ENCODINGS: dict[str, Encoding[Any, Any]] = {"subspace": SubspaceEncoding(), "head": HeadEncoding()}


@dataclass(frozen=True)
class StreamSpec:
    """A named stream's method, and where in a model its rows come from."""

    name: str
    method: Method[Any, Any, Any]
    layer: dict[str, Any] | None = None

    @property
    def encoding(self) -> Encoding[Any, Any]:
        return ENCODINGS[self.method.kind]

    def layer_beside(self, other: StreamSpec) -> dict[str, Any] | None:
        """Its layer, to compare with another's. Older workers did not say how they chose rows."""
        if self.layer and other.layer and "rows" not in other.layer:
            return {key: value for key, value in self.layer.items() if key != "rows"}
        return self.layer

    def to_message(self) -> pb.Stream:
        message = pb.Stream(name=self.name, layer=json.dumps(self.layer) if self.layer else "")
        self.encoding.write_settings(message, self.method.settings)
        return message

    @classmethod
    def from_message(cls, message: pb.Stream) -> StreamSpec:
        check_name("stream", message.name)
        if (kind := message.custom.kind or message.WhichOneof("settings")) not in ENCODINGS:
            raise InputError(f"stream {message.name!r} has no settings of a known kind")
        at_most("the length of a layer's description", len(message.layer), MAX_LAYER)
        try:
            layer = json.loads(message.layer) if message.layer else None
        except ValueError as error:
            raise InputError(f"stream {message.name!r} has a layer that is not JSON") from error
        return cls(message.name, ENCODINGS[kind].read_method(message), layer)

    def write_contribution(self, message: pb.Cache, contribution: Contribution) -> None:
        message.stream, message.clock = self.name, contribution.clock
        self.encoding.write_contribution(message, contribution)

    def read_contribution(self, message: pb.Cache) -> Contribution:
        try:
            at_most("a cache's clock", message.clock, MAX_COUNT * MAX_SLOTS)
            return self.encoding.read_contribution(message, self.method.settings)
        except InputError as error:
            raise type(error)(f"stream {self.name!r}: {error}") from None

    def write_model(self, message: pb.Model, live: Any, want: pb.Want) -> None:
        message.stream, message.version = self.name, live.version
        self.encoding.write_model(message, live, want)

    def read_model(self, message: pb.Model, earlier: Any = None) -> Any:
        return self.encoding.read_model(message, self.method.settings, earlier)


def check_name(kind: str, name: str) -> None:
    at_most(f"the length of a {kind}'s name", len(name), MAX_NAME)
    if not name or not name.isprintable():
        raise InputError(f"a {kind}'s name must be printable text, not {name!r}")


def shard_name(site: str, shard: int) -> str:
    return f"{site}/{shard}"
