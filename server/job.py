"""What live jobs and fits share: streams, and slots that feed them. The hub's lock guards a job."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from eigenstream.core.checks import at_most
from eigenstream.core.devices import bytes_in, moved
from eigenstream.core.errors import BusyError, ConflictError, InputError, NoRoomError, NotFoundError
from eigenstream.core.method import Contribution, StreamState
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import MAX_SLOT_BYTES, MAX_STREAMS, StreamSpec
from eigenstream.server.charge import COPIES, Charge, Plan
from eigenstream.server.last_answer import LastAnswer
from eigenstream.server.slot import Slot
from eigenstream.server.stream import Stream
from eigenstream.server.working_space import WorkingSpace
from eigenstream.store.results import Result

# Given how many more bytes a job would keep, and what it would then be charged, it may refuse them.
Admit = Callable[[int, Charge], None]
# Settings whose stored values would mean nothing to a user.
_IN_WORDS = {
    "outputs": "another task or number of targets",
    "multilabel": "another task",
    "class_weight": "other class weights",
}


class Job(ABC):
    """Named streams, and a slot for each worker that feeds them."""

    phase: pb.Phase
    expected_sites = 0  # zero for a live job
    spread: pb.Spread | None = None  # for a live job on several servers; rebound, never changed
    draft_id = ""

    def __init__(self, name: str) -> None:
        self.name = name
        self.streams: dict[str, Stream] = {}
        self.slots: dict[str, Slot] = {}
        self.pushed_bytes = self.slot_bytes = 0
        self.space = WorkingSpace()  # its server's, once it has one
        self.charge, self._plan = Charge(), Plan()
        self.refused: dict[str, str] = {}  # why each slot's last push found no room

    @property
    def over(self) -> bool:
        return self.phase in (pb.PHASE_DONE, pb.PHASE_FAILED)

    def nbytes(self, slot_growth: int = 0) -> int:
        """The memory that it keeps, or that is kept for it."""
        return self.charge.kept(self.slot_bytes + slot_growth)

    @property
    def room(self) -> int:
        """The most working space that it borrows at a time."""
        return COPIES * self.nbytes() if self.phase == pb.PHASE_DONE else self.charge.room

    def running_to_end(self, now: float) -> bool:
        """Whether it is a fit that will soon free its memory, with no help."""
        return bool(self.expected_sites) and not (self.over or self.refused or self.trouble(now))

    @property
    def room_to_compute(self) -> int:
        return self.room if self.phase == pb.PHASE_DONE else self.charge.computing

    def room_to_reply(self, request: pb.PushRequest) -> int:
        """For the models that a push asks for and lacks, and for a draft."""
        lives = ((self.stream(want.stream).live, want) for want in request.wants)
        due = [want for live, want in lives if live is not None and live.version != want.version]
        details = sum(want.regression or want.HasField("built") for want in due)
        draft = self.phase == pb.PHASE_REFINE and request.draft_id != self.draft_id
        return COPIES * ((bool(due) + draft) * self.charge.answers + details * self.charge.detail)

    def computing(self) -> AbstractContextManager[None]:
        """Wait for room for a step or a solve. Enter it before any lock that those take."""
        return self.space.borrowing(self.room_to_compute)

    def writing(self) -> AbstractContextManager[None]:
        """Wait for room to serialise a slot, or the job's record. Never under the hub's lock."""
        done = self.phase == pb.PHASE_DONE
        return self.space.borrowing(self.room if done else self.charge.messages)

    def join(
        self, request: pb.OpenRequest, specs: Sequence[StreamSpec], now: float, admit: Admit
    ) -> pb.OpenReply:
        """Add a worker's streams, if they fit and `admit` allows. Returns what is now fixed."""
        shards = self._check_joining(request, specs)
        every = {name: stream.spec for name, stream in self.streams.items()}
        for spec in specs:
            self._check_same(every.setdefault(spec.name, spec), spec)
        methods = [spec.method for spec in every.values()]
        at_most("the number of streams in a job", len(methods), MAX_STREAMS)
        shares = any(getattr(method.settings, "share", None) for method in methods)
        push = "one worker's push, in bytes," + " which --max-rank or max_rank= would cut," * shares
        at_most(push, sum(method.wire_bytes for method in methods), MAX_SLOT_BYTES)
        plan = self._plan.joined(request, shards)
        charge = self._charged(every, plan, self._feeders(), {})
        if not self.over:
            admit(charge.kept(self.slot_bytes) - self.charge.kept(self.slot_bytes), charge)
        self.charge, self._plan = charge, plan
        # Rebound, so that other threads can read it without the lock.
        self.streams = {name: self.streams.get(name) or Stream(s) for name, s in every.items()}
        return pb.OpenReply(streams=[every[spec.name].to_message() for spec in specs])

    def claim(self, request: pb.ClaimRequest, now: float) -> tuple[Slot, pb.ClaimReply]:
        """Give a slot a new epoch. Returns a snapshot of it, and the reply less its contents."""
        slot = self.slots[request.slot] = self.slot(request.slot)
        # Epochs follow the wall clock, so they still grow after a server has lost its disk.
        slot.epoch, slot.sequence = max(slot.epoch + 1, int(now * 1e6)), 0
        slot.seen_at, reply = now, pb.ClaimReply(epoch=slot.epoch)
        for name, stream in self.streams.items():
            own = slot.contributions[name].count if name in slot.contributions else 0
            reply.others[name] = max(stream.clock - own, 0)
        return copy.copy(slot), reply

    def stream(self, name: str) -> Stream:
        if name not in self.streams:
            raise NotFoundError(f"job {self.name!r} has no stream {name[:80]!r}")
        return self.streams[name]

    def decode(
        self, request: pb.PushRequest, device: torch.device, handed: Mapping[str, Contribution]
    ) -> dict[str, Contribution]:
        """A push's contributions, by stream. This needs no lock."""
        pushed = {}
        for cache in request.caches:
            spec = self.stream(name := cache.stream).spec
            pushed[name] = moved(handed.get(name) or spec.read_contribution(cache), device)
        if len(pushed) < len(request.caches):
            raise InputError("a push names one stream twice")
        return pushed

    def accept(
        self, request: pb.PushRequest, pushed: Mapping[str, Contribution], now: float, admit: Admit
    ) -> None:
        """Replace a slot's contributions and place together, and advance the streams' clocks."""
        slot = self.slot(request.slot)
        held = slot.after(request.base, pushed)
        streams = {name: self.streams[name] for name in pushed}
        shared = {
            name: stream.spec.method.reconcile(stream.shared, pushed[name].statistics)
            for name, stream in streams.items()
            if pushed[name].statistics
        }
        charge, nbytes = self._admit_push(slot, held, shared, admit)  # the last check
        for name, stream in streams.items():
            new, old = held[name], slot.contributions.get(name)
            if old and old.statistics is not new.statistics:
                self.space.linger(old, charge.contributions[name])
            # Rows that refill a lost slot are already in the clock that their worker knows.
            known = old.count if old else 0 if request.sequence == 1 else new.count
            stream.clock = max(stream.clock + max(new.count - known, 0), new.clock)
            stream.shared = shared.get(name, stream.shared)
            stream.touch(now)
        self.charge, self.slot_bytes = charge, self.slot_bytes + nbytes - slot.nbytes
        slot.epoch, slot.sequence = request.epoch, request.sequence
        # A copy, since a part of a message would keep the whole message alive.
        slot.contributions, slot.nbytes, slot.progress = held, nbytes, copy.copy(request.progress)
        slot.pushed_at = slot.seen_at = now
        self.slots[slot.name] = slot

    def state(self, stream: Stream) -> StreamState:
        name, slots = stream.spec.name, sorted(self.slots.items())
        held = {key: slot.contributions[name] for key, slot in slots if name in slot.contributions}
        return StreamState(name, stream.spec.method, held, stream.clock, stream.live)

    def solver(self, lacking: str) -> Callable[[], bytes]:
        """A call that solves the job's result as of now, away from the hub's lock."""
        states = [(stream.answer, self.state(stream)) for stream in self.streams.values()]
        layers = {name: s.spec.layer for name, s in self.streams.items() if s.spec.layer}
        answer, fit = self._answering(), bool(self.expected_sites)

        def solve(last: LastAnswer, state: StreamState) -> Any:
            """A fit's result repeats exactly, whatever was exported on the way."""
            return answer(state) if fit and not lacking else last.of(state, answer, warm=not fit)

        solvers = {state.name: partial(solve, last, state) for last, state in states}
        return lambda: Result.solved(solvers, layers, lacking).to_bytes()

    def lacking(self) -> str:
        """Words for the sites or shards that a result would lack."""
        return ""

    def finished(self, slot: Slot) -> bool:
        """Whether the job needs nothing more from this slot's worker."""
        return slot.progress.collected

    def unfinished(self) -> list[Slot]:
        return [slot for slot in self.slots.values() if not self.finished(slot)]

    def trouble(self, now: float) -> str:
        """Why the job failed, or who it needs and does not hear from, or has no room for."""
        refused = ((name, why) for name, why in self.refused.items() if name in self.slots)
        return next((f"{name!r} cannot push: {why}" for name, why in refused), "")

    def inform(self, reply: pb.PushReply, request: pb.PushRequest, now: float) -> None:
        """Tell a worker where the job stands."""
        reply.phase, reply.trouble = self.phase, self.trouble(now)
        reply.clocks.update({name: stream.clock for name, stream in self.streams.items()})

    def record(self) -> pb.JobRecord:
        """The job for a checkpoint, less its streams and slots."""
        return pb.JobRecord(sites=[pb.OpenRequest(job=self.name)])

    @abstractmethod
    def slot(self, name: str) -> Slot:
        """The slot of that name. For a live worker it may be a new one, not yet in the job."""

    @abstractmethod
    def _check_joining(self, request: pb.OpenRequest, specs: Sequence[StreamSpec]) -> int:
        """Refuse a request that does not fit, or return how many slots it leaves reserved."""

    def _feeders(self) -> int:
        return sum(slot.nbytes > 0 for slot in self.slots.values())

    def _charged(
        self, specs: Mapping[str, StreamSpec], plan: Plan, feeders: int, shared: Mapping[str, Any]
    ) -> Charge:
        shared = {name: stream.shared for name, stream in self.streams.items()} | dict(shared)
        workers = max(feeders, plan.slots, 1)
        footprints = {
            name: spec.method.footprint(plan.load(workers, shared.get(name)))
            for name, spec in specs.items()
        }
        return Charge.of(footprints, plan, workers)

    def _admit_push(
        self, slot: Slot, held: Mapping[str, Contribution], shared: Mapping[str, Any], admit: Admit
    ) -> tuple[Charge, int]:
        """The job's charge and the slot's, with all that its worker may yet add to these."""
        charge, feeders = self.charge, self._feeders() + (not slot.nbytes)
        agreed = all(value is self.streams[name].shared for name, value in shared.items())
        if not agreed or max(feeders, self._plan.slots) != charge.workers:
            specs = {name: stream.spec for name, stream in self.streams.items()}
            charge = self._charged(specs, self._plan, feeders, shared)
        nbytes = sum(max(bytes_in(part), charge.contributions[n]) for n, part in held.items())
        kept = charge.kept(self.slot_bytes + nbytes - slot.nbytes)
        try:
            admit(kept - self.charge.kept(self.slot_bytes), charge)
        except (BusyError, NoRoomError) as error:
            if slot.name in self.slots:
                self.refused[slot.name] = str(error)
            raise
        self.refused.pop(slot.name, None)
        return charge, nbytes

    def _answering(self) -> Callable[[StreamState], Any]:
        return StreamState.solve

    def _check_same(self, held: StreamSpec, given: StreamSpec) -> None:
        ours, theirs = held.method.settings, given.method.settings
        if type(ours) is not type(theirs):
            raise self._conflict(f"another kind of stream named {held.name!r}")
        # A fit's workers adopt what the first launch resolved. Live ones are already running.
        keys = [field.name for field in fields(ours) if field.compare or not self.expected_sites]
        pairs = [(key, getattr(ours, key), getattr(theirs, key)) for key in keys]
        layers = _differing("layer", held.layer_beside(given), given.layer_beside(held))
        for key, value, other in [*pairs, layers]:
            if value == other:
                continue
            if key == "float64":
                raise ConflictError(
                    f"job {self.name!r} has rows {'in' if value else 'narrower than'} float64, and "
                    "these are not; convert them, or use another job name"
                )
            if key in _IN_WORDS:
                raise self._conflict(f"{_IN_WORDS[key]} for {held.name!r}")
            value, other = ("unset" if each is None else repr(each) for each in (value, other))
            raise self._conflict(f"{key} {value} for {held.name!r}, not {other}")

    def _conflict(self, what: str) -> ConflictError:
        return ConflictError(f"job {self.name!r} already has {what}; use another job name")


def _differing(key: str, ours: Any, theirs: Any) -> tuple[str, Any, Any]:
    """The innermost key at which two descriptions differ, with its two values."""
    if all(isinstance(each, dict) for each in (ours, theirs)):
        for inner in ours | theirs:
            if (value := ours.get(inner)) != (other := theirs.get(inner)):
                return _differing(f"a layer with {inner}", value, other)
    return key, ours, theirs
