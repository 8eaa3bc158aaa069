"""A job with no end, which workers join and leave as they please."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from eigenstream.core.checks import at_most
from eigenstream.core.errors import ConflictError, NotFoundError, SupersededError
from eigenstream.core.method import Contribution, StreamState
from eigenstream.core.subspace.swamping import far_larger
from eigenstream.proto import roster
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import MAX_NAME, MAX_SLOTS, StreamSpec, check_name
from eigenstream.server.job import Admit, Job
from eigenstream.server.measuring import measure, redealt_among, trails_after
from eigenstream.server.models import KnownModel
from eigenstream.server.slot import LIVE_SECONDS, Slot
from eigenstream.server.spread import settled
from eigenstream.server.stream import Stream
from eigenstream.server.twins import Twins, forgetful

_FADED = 2.0**-30  # an age weight of a billionth, which no float32 answer would notice
_MISSED_SECONDS = 900.0  # a faded slot stays this long, so that its worker's silence is noticed
_CROWD = 256  # but with more slots than this, it goes at once


class LiveJob(Job):
    """Makes a slot for each run of a worker, and drops those that have faded away.

    It takes rows from one model only, and counts the rows that two workers share once.
    """

    phase = pb.PHASE_LIVE

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.model, self._twins = KnownModel(name), Twins()

    def join(
        self, request: pb.OpenRequest, specs: Sequence[StreamSpec], now: float, admit: Admit
    ) -> pb.OpenReply:
        self.model.check(request.model, settled=any(map(_has_ended, self.slots.values())))
        spread = settled(self, request)
        reply = super().join(request, specs, now, admit)
        self.spread = spread
        self.model.add(request.model)
        return reply

    def claim(self, request: pb.ClaimRequest, now: float) -> tuple[Slot, pb.ClaimReply]:
        """A run keeps its slot under any name, and never gets another run's.

        The slot passes to the new epoch only with a push, which replaces all that it holds. So a
        claim that arrives after its own retry does not shut its worker out.
        """
        at_most("the length of a run's id", len(request.run), MAX_NAME)
        request = copy.copy(request)
        request.slot = self._slot_for(request.slot, request.run)
        before = copy.copy(self.slot(request.slot))
        _, reply = super().claim(request, now)
        slot = self.slots[request.slot]
        slot.run, slot.granted = request.run, max(slot.epoch, before.granted + 1)
        if before.epoch:
            slot.epoch, slot.sequence = before.epoch, before.sequence
        reply.epoch, reply.slot, reply.rows = slot.granted, slot.name, slot.rows
        reply.progress.collected = bool(request.run) and self.finished(slot)
        return copy.copy(slot), reply

    def slot(self, name: str) -> Slot:
        if name in self.slots:
            return self.slots[name]
        check_name("worker", name)
        at_most(f"the number of workers in job {self.name!r}", len(self.slots) + 1, MAX_SLOTS)
        return Slot(name)

    def accept(
        self, request: pb.PushRequest, pushed: Mapping[str, Contribution], now: float, admit: Admit
    ) -> None:
        at_most("the length of a run's id", len(request.run), MAX_NAME)
        before = copy.copy(self.slot(request.slot))
        if before.epoch and before.run != request.run:  # the server has lost the slot meanwhile
            raise SupersededError(f"another process has taken over {before.name!r}")
        trails = trails_after(before, request, pushed)
        super().accept(request, pushed, now, admit)
        slot = self.slots[request.slot]
        slot.run, slot.trails = request.run, trails
        slot.elsewhere = frozenset(request.elsewhere or (before.elsewhere if request.base else ()))
        slot.nbytes += (nbytes := sum(len(digest.spans) for digest in set(trails.values())))
        self.slot_bytes += nbytes
        slot.most_rows = max(slot.most_rows, slot.rows, request.most_rows)
        measure(slot, before, request, pushed)
        if not request.base:
            self._twins.forget(slot.name)
        twin = self._twins.of(slot.name)
        self._twins.update(slot, self.slots, self.streams)
        for stream in self.streams.values() if twin != self._twins.of(slot.name) else ():
            stream.touch(now)

    def drop(self, site: str, now: float) -> None:
        """Remove a worker with its rows."""
        if site not in self.slots:
            raise NotFoundError(f"job {self.name!r} has no worker {site[:80]!r}")
        for stream in map(self.stream, self._remove(site).contributions):
            method, held = stream.spec.method, super().state(stream).contributions.values()
            parts = (part.statistics for part in held if part.statistics)
            stream.shared = reduce(method.reconcile, parts, None)
            if method.iterative or not held:  # or the model would keep what it learned from them
                stream.live, stream.figures = None, method.figures(None)
            stream.touch(now)
        if not self.slots:
            self.model = KnownModel(self.name)

    def evict(self, now: float) -> None:
        for slot in list(self.slots.values()):
            crowded = len(self.slots) > _CROWD and bool(slot.contributions)
            if (crowded or now - slot.seen_at > _MISSED_SECONDS) and self._has_faded(slot):
                self._remove(slot.name)

    def state(self, stream: Stream) -> StreamState:
        state, repeated = super().state(stream), self._repeated(stream)
        counted = {name: part for name, part in state.contributions.items() if name not in repeated}
        return replace(state, contributions=counted)

    def twin(self, slot: Slot, stream: Stream) -> str:
        """The worker that also holds this slot's rows of a stream, so that they are left out."""
        return self._twins.covering(slot, stream, self.slots)

    def rows(self, stream: Stream) -> int:
        """How many rows count. In a stream that forgets, so do those of slots that have gone."""
        name = stream.spec.name
        total = (
            stream.clock if forgetful(stream) else sum(s.count(name) for s in self.slots.values())
        )
        return total - sum(self.slots[worker].count(name) for worker in self._repeated(stream))

    def outliers(self) -> dict[str, str]:
        """The workers whose values swamp the other rows, each with a stream in which they do."""
        found = {name: min(slot.swamped) for name, slot in self.slots.items() if slot.swamped}
        for stream in self.streams:
            sizes = {name: slot.mean_squares.get(stream, 0) for name, slot in self.slots.items()}
            found = dict.fromkeys(far_larger(sizes), stream) | found
        return found

    def begin_export(self, reply: pb.ExportReply) -> None:
        """Refuse a result that is known to count rows twice, or else say what it may lack."""
        last = max(self.slots.values(), key=lambda slot: slot.epoch, default=None)
        if last and not self._forgets and (earlier := self._redealt(last.witness)):
            raise ConflictError(roster.doubled(self.name, earlier))
        reply.roster.CopyFrom(self.roster())

    def roster(self) -> pb.Roster:
        """A worker whose rows a twin stands for lacks none."""
        slots = [slot for slot in self.slots.values() if not self._is_covered(slot)]
        return pb.Roster(
            unfinished=[slot.name for slot in slots if not self.finished(slot)],
            rewound=[slot.name for slot in slots if slot.rows < slot.most_rows],
            members=self._members(slots),
        )

    def lacking(self) -> str:
        return roster.lacking([self.roster()])

    def inform(self, reply: pb.PushReply, request: pb.PushRequest, now: float) -> None:
        super().inform(reply, request, now)
        reply.twin = self._twins.of(request.slot)
        if request.durable and not self._forgets and (slot := self.slots.get(request.slot)):
            reply.abandoned = min(self._abandoned(request.epoch / 1e6, now), default="")
            reply.redealt.extend(self._redealt(slot.witness))

    def record(self) -> pb.JobRecord:
        marks = self.model.marks or [pb.ModelMark()]
        sites = (pb.OpenRequest(job=self.name, spread=self.spread, model=mark) for mark in marks)
        return pb.JobRecord(sites=sites)

    def _slot_for(self, name: str, run: str) -> str:
        """Older workers, and the states that they saved, have only a name to go by."""
        own = (slot.name for slot in self.slots.values() if run and slot.run == run)
        if found := next(own, ""):
            return found
        if name not in self.slots or self.slots[name].run == run:
            return name
        if run and (other := f"{name[: MAX_NAME - 9]}~{run[:8]}") not in self.slots:
            return other
        raise ConflictError(
            f"job {self.name!r} already has a worker {name!r}, whose rows would be lost; "
            "use another worker= or job="
        )

    def _members(self, counted: Sequence[Slot]) -> list[pb.Member]:
        """Every run, so that a server that has lost one's rows is found out by the others."""
        if not self.spread:
            return []
        places = {each.stream: each.server for each in self.spread.placements}
        owed = {slot.name for slot in counted if self.finished(slot) and not self._forgets}
        members = [pb.Member(name=slot.name, run=slot.run) for slot in self.slots.values()]
        for member in (each for each in members if each.name in owed):
            streams = self.slots[member.name].elsewhere
            member.servers.extend({places[name] for name in streams if name in places})
        return members

    def _redealt(self, stream: str) -> list[str]:
        """Unless each worker of both runs has a twin, so that their rows count once."""
        earlier = redealt_among(self.slots.values(), stream)
        since = self.slots[earlier[0]].epoch if earlier else math.inf
        single = (s for s in self.slots.values() if s.epoch >= since and not self._twins.of(s.name))
        return earlier if any(single) else []

    def _abandoned(self, before: float, now: float) -> Iterator[str]:
        """The workers whose rows count, though they fell silent before that time unfinished."""
        for slot in self.unfinished():
            silent = slot.seen_at < min(before, now - LIVE_SECONDS)
            if silent and slot.rows and not self._is_covered(slot):
                yield slot.name

    @property
    def _forgets(self) -> bool:
        return all(map(forgetful, self.streams.values()))

    def _repeated(self, stream: Stream) -> set[str]:
        return {name for name in self._twins if self.twin(self.slots[name], stream)}

    def _is_covered(self, slot: Slot) -> bool:
        streams = map(self.stream, slot.contributions)
        return bool(slot.contributions) and all(self.twin(slot, stream) for stream in streams)

    def _remove(self, name: str) -> Slot:
        slot = self.slots.pop(name)
        self.slot_bytes -= slot.nbytes
        self._twins.forget(name)
        return slot

    def _has_faded(self, slot: Slot) -> bool:
        if not slot.contributions:  # results must go on naming a worker that left all its rows out
            return self.finished(slot) or self._forgets
        return all(_is_faded(part, self.streams[name]) for name, part in slot.contributions.items())

    def _check_joining(self, request: pb.OpenRequest, specs: Sequence[StreamSpec]) -> int:
        if request.sites:
            raise self._conflict("live workers")
        return 0


def _has_ended(slot: Slot) -> bool:
    return slot.progress.collected and bool(slot.contributions)


def _is_faded(contribution: Contribution, stream: Stream) -> bool:
    settings = stream.spec.method.settings
    return (
        bool(settings.half_life) and contribution.aged(stream.clock, settings).age_weight < _FADED
    )
