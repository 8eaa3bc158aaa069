"""`Encoding`: how one kind of stream travels and is stored. Reading checks everything."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from eigenstream.core.method import Contribution, Method, Settings
from eigenstream.proto import service_pb2 as pb

MAX_COUNT = 2**50  # so that the counts of every slot add up within 64 bits


class Encoding[S: Settings, Live](ABC):
    """Writes and reads a method's settings, its contributions and its live model."""

    @abstractmethod
    def write_settings(self, message: pb.Stream, settings: S) -> None: ...

    @abstractmethod
    def read_method(self, message: pb.Stream) -> Method[S, Live, Any]: ...

    @abstractmethod
    def write_contribution(self, message: pb.Cache, contribution: Contribution) -> None: ...

    @abstractmethod
    def read_contribution(self, message: pb.Cache, settings: S) -> Contribution: ...

    @abstractmethod
    def write_model(self, message: pb.Model, live: Live, want: pb.Want) -> None: ...

    @abstractmethod
    def read_model(self, message: pb.Model, settings: S, earlier: Live | None) -> Live:
        """`earlier` is the model that the reader had, and has whatever the message leaves out."""

    def want_detail(self, want: pb.Want, detail: str, live: Live | None) -> None:  # noqa: B027
        """Ask also for one of the parts of the model that only some workers need."""


def write_fields(message: Message, source: object, names: Sequence[str]) -> None:
    for name in names:
        if (value := getattr(source, name)) is not None:
            setattr(message, name, value)


def read_fields(message: Message, names: Sequence[str]) -> dict[str, Any]:
    """An optional field that is absent reads as None."""
    described = message.DESCRIPTOR.fields_by_name
    absent = {name for name in names if described[name].has_presence and not message.HasField(name)}
    return {name: None if name in absent else getattr(message, name) for name in names}
