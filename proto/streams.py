"""A stream's description on the wire, and the limits that client and server both keep."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.settings import HeadSettings, Settings, SubspaceSettings, at_most
from eigenstream.proto import service_pb2 as pb

MAX_NAME = 200
MAX_JOBS = 256
MAX_STREAMS = 8_192
MAX_SLOTS = 4_096
MAX_SLOT_BYTES = 2_000_000_000  # protobuf stops at 2 GiB


@dataclass(frozen=True)
class StreamSpec:
    name: str
    settings: Settings
    layer: dict[str, Any] | None = None

    def to_message(self) -> pb.Stream:
        kind = "subspace" if isinstance(self.settings, SubspaceSettings) else "head"
        settings: dict[str, Any] = {kind: asdict(self.settings)}
        layer = json.dumps(self.layer) if self.layer else ""
        return pb.Stream(name=self.name, layer=layer, **settings)

    @classmethod
    def from_message(cls, message: pb.Stream) -> "StreamSpec":
        check_name("stream", message.name)
        if (kind := message.WhichOneof("settings")) is None:
            raise InputError(f"stream {message.name!r} has no settings")
        given, make = (
            getattr(message, kind),
            SubspaceSettings if kind == "subspace" else HeadSettings,
        )
        described = given.DESCRIPTOR.fields_by_name
        values: dict[str, Any] = {
            name: None
            if described[name].has_presence and not given.HasField(name)
            else getattr(given, name)
            for name in (field.name for field in fields(make))
        }
        at_most("the length of a layer's description", len(message.layer), 4 * MAX_NAME)
        try:
            layer = json.loads(message.layer) if message.layer else None
        except ValueError as error:
            raise InputError(f"stream {message.name!r} has a layer that is not JSON") from error
        return cls(message.name, make(**values), layer)

    @property
    def subspace_settings(self) -> SubspaceSettings:
        if not isinstance(self.settings, SubspaceSettings):
            raise InputError(f"stream {self.name!r} is a head, not a subspace")
        return self.settings

    @property
    def cache_bytes(self) -> int:
        """About how much of the server's memory one slot's cache takes."""
        settings = self.settings
        if isinstance(settings, HeadSettings):
            return 8 * (settings.width + settings.outputs + 1) ** 2
        if settings.exact:
            return 8 * settings.width * (settings.width + 1)
        rows = settings.rank if settings.rule == "plain" else settings.size
        return settings.width * (8 + rows * settings.dtype.itemsize)

    @property
    def wire_bytes(self) -> int:
        packed = isinstance(self.settings, HeadSettings) or self.settings.exact
        return self.cache_bytes // 2 if packed else self.cache_bytes


def check_name(kind: str, name: str) -> None:
    at_most(f"the length of a {kind}'s name", len(name), MAX_NAME)
    if not name or not name.isprintable():
        raise InputError(f"a {kind}'s name must be printable text, not {name!r}")


def shard_name(site: str, shard: int) -> str:
    return f"{site}/{shard}"
