"""One stream on the server: its clock, its live model and last answer, and when a step is due."""

import math
import threading
from dataclasses import replace
from typing import Any

from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec
from eigenstream.server.last_answer import LastAnswer

_SETTLING_UPDATES = 32  # at half a power step each, enough for any gap that matters
_SETTLING_PAUSE = 0.02  # seconds between those, which leaves room for other streams
_WATCHED_SECONDS = 10.0  # since a worker last asked for the model
_LEAST_REST = 0.5  # seconds between the steps of a model that only the metrics see


class Stream:
    """Schedules a method's steps. The hub's lock guards it.

    `lock` is held through a step that someone needs. One for the metrics is `aside` instead.
    """

    def __init__(self, spec: StreamSpec) -> None:
        self.spec = spec
        self.clock = 0  # the rows that it has taken in
        self.shared: Any = None  # see `Method.reconcile`
        self.live: Any = None
        self.lock = threading.Lock()
        self.aside: threading.Event | None = None  # which is set when that step ends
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
        """When the workers that pull the model need a step: at once, for new contributions."""
        if not (self.owed and self._watched(now)):
            return math.inf
        return now if self.owed == _SETTLING_UPDATES else self.health.updated_at + _SETTLING_PAUSE

    def due_for_metrics_at(self, now: float) -> float:
        unseen = self._whole or self._watched(now) or self.lock.locked()
        return self.rest_until if self.owed and not unseen else math.inf

    def overtake(self) -> None:
        """Disown the step that is aside. It keeps the method, with any CUDA graph's buffers."""
        self.aside, self.spec = None, replace(self.spec, method=replace(self.spec.method))

    def record_update(self, now: float, seconds: float, error: str) -> None:
        health = self.health
        health.error, health.updated_at = error, health.updated_at if error else now
        health.updates += 1
        health.failed_updates += bool(error)
        health.update_seconds += seconds
        self.rest_until = now + _LEAST_REST

    def _watched(self, now: float) -> bool:
        return now - self.wanted_at <= _WATCHED_SECONDS
