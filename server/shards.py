"""What a fit does to its shards' contributions, beyond storing them."""

from dataclasses import replace
from functools import reduce

from eigenstream.core.devices import bytes_in
from eigenstream.core.merging import Part
from eigenstream.core.method import Contribution, StreamState
from eigenstream.proto import service_pb2 as pb
from eigenstream.server.slot import Slot


def keeping_statistics(held: Contribution | None, new: Contribution) -> Contribution:
    """A shard that moves in its second pass is pushed whole again, with the same rows.

    Its statistics must stay the very same object, or a solver would begin its rounds again.
    """
    if held and held.measurement and new.statistics and new.count == held.count:
        return replace(new, statistics=held.statistics, clock=held.clock)
    return new


def rewind(slot: Slot, *, to_start: bool) -> None:
    """To the end of its first pass, or to its start. A new epoch has its worker claim it again."""
    parts = {} if to_start else slot.contributions
    slot.contributions = {name: replace(part, measurement=None) for name, part in parts.items()}
    slot.nbytes = sum(map(bytes_in, slot.contributions.values()))
    place = pb.Progress(position=slot.progress.position, collected=slot.progress.collected)
    slot.progress = pb.Progress() if to_start else place
    slot.epoch, slot.sequence = slot.epoch + 1, 0


def as_one(state: StreamState) -> Part:
    """All the shards' statistics as one. A layer that no row reached has empty ones."""
    held = [part.statistics for part in state.contributions.values() if part.statistics]
    parts = held or [state.method.accumulator().snapshot()]
    return reduce(Part.joined, (Part(state.method.settings, each) for each in parts))
