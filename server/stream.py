"""One stream on the server: its clock, its live model, and when that is next updated."""

import math
import threading
from typing import Any

from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec
from eigenstream.server.last_answer import LastAnswer

_SETTLING_UPDATES = 32  # at half a power step each, enough for any gap that matters
_SETTLING_PAUSE = 0.02  # seconds between those, which leaves room for other streams
_WATCHED_SECONDS = 10.0  # since a worker last asked for the model
# A model that only the metrics see rests twenty times as long as its update took, so it costs 5%.
_REST, _LEAST_REST = 20, 0.5


class Stream:
    """Schedules a method's steps. The hub's lock guards it, and `lock` is held through a step."""

    def __init__(self, spec: StreamSpec) -> None:
        self.spec = spec
        self.clock = 0  # the rows that it has taken in
        self.shared: Any = None  # see `Method.reconcile`
        self.live: Any = None
        self.lock = threading.Lock()
        self.figures = spec.method.figures(None)
        # A basis of the whole space costs d³ a step, and would show the metrics nothing.
        self._whole = self.figures.get("rank") == spec.method.settings.width > 256
        self.health = pb.StreamStatus()  # the updates' counts, times and last error
        self.owed = 0  # updates to run, unless the model settles first
        self.wanted_at, self.rest_until = -math.inf, 0.0
        self.answer = LastAnswer()

    @property
    def behind(self) -> bool:
        """Whether the model lacks some contribution."""
        return self.owed == _SETTLING_UPDATES or bool(self.health.error)

    @property
    def ever_pulled(self) -> bool:
        return self.wanted_at > -math.inf

    def touch(self, now: float) -> None:
        """Note new contributions. However many come before the next update, they share it."""
        if not self.owed:
            self.rest_until = max(self.rest_until, now + _LEAST_REST)
        self.owed = _SETTLING_UPDATES

    def due_at(self, now: float) -> float:
        """At once for new contributions, if workers pull the model. Otherwise after a rest."""
        if not self.owed:
            return math.inf
        if now - self.wanted_at > _WATCHED_SECONDS:
            return math.inf if self._whole else self.rest_until
        return now if self.owed == _SETTLING_UPDATES else self.health.updated_at + _SETTLING_PAUSE

    def record_update(self, now: float, seconds: float, error: str) -> None:
        health = self.health
        health.error, health.updated_at = error, health.updated_at if error else now
        health.updates += 1
        health.failed_updates += bool(error)
        health.update_seconds += seconds
        self.rest_until = now + max(_LEAST_REST, _REST * seconds)
