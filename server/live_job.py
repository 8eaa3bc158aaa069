"""A job with no end, which workers join and leave as they please."""

from collections.abc import Sequence

from eigenstream.core.checks import at_most
from eigenstream.core.method import Contribution
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import MAX_SLOTS, StreamSpec, check_name
from eigenstream.server.job import Admit, Job
from eigenstream.server.slot import Slot
from eigenstream.server.spread import settled

_FADED = 2.0**-30  # an age weight of a billionth, which no float32 answer would notice
_MISSED_SECONDS = 900.0  # a faded slot stays this long, so that its worker's silence is noticed
_CROWD = 256  # but with more slots than this, it goes at once


class LiveJob(Job):
    """Makes a slot for each new worker, and drops those that have faded away."""

    phase = pb.PHASE_LIVE

    def join(
        self, request: pb.OpenRequest, specs: Sequence[StreamSpec], now: float, admit: Admit
    ) -> pb.OpenReply:
        spread = settled(self, request)
        reply = super().join(request, specs, now, admit)
        self.spread = spread
        return reply

    def record(self) -> pb.JobRecord:
        return pb.JobRecord(sites=[pb.OpenRequest(job=self.name, spread=self.spread)])

    def slot(self, name: str) -> Slot:
        if name in self.slots:
            return self.slots[name]
        check_name("worker", name)
        at_most(f"the number of workers in job {self.name!r}", len(self.slots) + 1, MAX_SLOTS)
        return Slot(name)

    def evict(self, now: float) -> None:
        for slot in list(self.slots.values()):
            crowded = len(self.slots) > _CROWD and bool(slot.contributions)
            faded = (self._has_faded(*item) for item in slot.contributions.items())
            if (crowded or now - slot.seen_at > _MISSED_SECONDS) and all(faded):
                self.slot_bytes -= self.slots.pop(slot.name).nbytes

    def _has_faded(self, name: str, contribution: Contribution) -> bool:
        clock, settings = self.streams[name].clock, self.streams[name].spec.method.settings
        return bool(settings.half_life) and contribution.aged(clock, settings).age_weight < _FADED

    def _check_joining(self, request: pb.OpenRequest, specs: Sequence[StreamSpec]) -> int:
        if request.sites:
            raise self._conflict("live workers")
        return 0
