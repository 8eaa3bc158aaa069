"""What a job costs: the memory that it keeps, and the most that it borrows at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from eigenstream.core.footprint import Footprint, Load
from eigenstream.core.heads.targets import Label, united
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.heads import read_labels

COPIES = 3  # of a message at once: protobuf's fields, protobuf's or gRPC's buffer, and the bytes
_OBJECTS = 2048  # bytes of Python's objects around one contribution or model
_FRAMING = 512  # bytes of a stream's name, shapes and counts in a message
_TRAIL = 16_384  # bytes of the digest of a live worker's rows, up to some billions of them


@dataclass(frozen=True)
class Plan:
    """What a job's sites have said that it will come to."""

    slots: int = 0  # that are reserved
    classes: tuple[Label, ...] = ()
    rows: Mapping[str, int] = field(default_factory=dict)  # by a fit's site
    drafted: bool = False  # whether it keeps a draft through a second pass
    summarised: bool = False  # whether it ends by pooling its slots into one, and sends that too

    def joined(self, request: pb.OpenRequest, slots: int) -> Plan:
        classes = united(self.classes, read_labels(request.classes))
        rows = {request.site: request.rows, **self.rows} if request.sites else {}
        drafted = self.drafted or request.second_pass
        return Plan(slots, classes, rows, drafted, self.summarised or request.summary)

    def load(self, workers: int, shared: object) -> Load:
        rows = sum(self.rows.values()) if self.rows else None
        return Load(workers, shared, rows, len(self.classes))


@dataclass(frozen=True)
class Charge:
    """The sums of a job's streams' footprints, in bytes."""

    contributions: Mapping[str, int] = field(default_factory=dict)  # one worker's, by stream
    slot: int = 0  # their sum
    reserved: int = 0  # for slots
    push: int = 0  # the length of a whole slot's message
    answers: int = 0
    detail: int = 0  # the largest of any stream
    models: int = 0
    computing: int = 0  # one step or solve at a time, beside the answers so far
    workers: int = 0  # that all these allow for

    @classmethod
    def of(cls, streams: Mapping[str, Footprint], plan: Plan, workers: int) -> Charge:
        every, trail = streams.values(), 0 if plan.rows else _TRAIL
        contributions = {name: e.contribution + _OBJECTS + trail for name, e in streams.items()}
        slot = sum(contributions.values())
        push = sum(each.wire + _FRAMING + trail for each in every)
        answers = sum(each.answer + _FRAMING for each in every)
        detail = max((each.detail for each in every), default=0)
        draft = plan.drafted * answers
        models = sum(each.model + _OBJECTS for each in every) + draft
        solving = max((each.work for each in every), default=0) + answers + draft
        sending = (COPIES + 1) * answers + plan.summarised * (COPIES + 1) * push
        computing = max(solving + plan.summarised * slot, sending)
        reserved = max(plan.slots, 1) * slot
        return cls(contributions, slot, reserved, push, answers, detail, models, computing, workers)

    def kept(self, slots: int) -> int:
        """Given the bytes in its slots."""
        return self.models + max(self.reserved, slots)

    @property
    def messages(self) -> int:
        """To decode a slot, or to send one or else the models and a draft."""
        longest = max(self.push, 2 * self.answers + self.detail)
        return max(2 * self.push + self.slot, COPIES * longest)

    @property
    def room(self) -> int:
        return max(self.computing, self.messages)
