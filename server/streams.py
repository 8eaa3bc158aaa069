"""One stream's clock and model: what the update loop does with the slots' caches."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

from eigenstream.core.ages import FADED, age_weight
from eigenstream.core.errors import IncompleteError
from eigenstream.core.heads.cross_entropy import HeadGradient
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.method import Learner, LiveHead
from eigenstream.core.heads.result import Head, Label, united
from eigenstream.core.linalg import polar
from eigenstream.core.linalg.decompose import descending_eigh
from eigenstream.core.linalg.precision import all_finite
from eigenstream.core.subspace.gradient import Gradient
from eigenstream.core.subspace.result import Subspace, assemble, solve
from eigenstream.core.subspace.settings import MAX_OUTPUTS, HeadSettings, SubspaceSettings, at_most
from eigenstream.core.subspace.summary import pool_means, pool_within
from eigenstream.core.subspace.tracking import LiveBasis, Tracker
from eigenstream.proto.caches import Cache
from eigenstream.proto.models import Live
from eigenstream.proto.streams import StreamSpec

Caches = Mapping[str, Cache]  # by slot, in a fixed order
_SETTLED = 1e-3  # the drift below which further steps on the same caches are not worth taking
_SETTLING_UPDATES = 32
_SETTLING_PAUSE = 0.02
_WATCHED_SECONDS = 10.0
_REST = 20  # an unwatched stream rests this many times as long as its update took
_LEAST_REST = 0.5


class Stream(ABC):
    """The hub's lock guards the clock and the schedule. `lock` guards the model's arithmetic."""

    def __init__(self, spec: StreamSpec) -> None:
        self.spec = spec
        self.clock = 0
        self.labels: tuple[Label, ...] = ()  # every label pushed so far
        self.lock = threading.Lock()
        self.live: Live | None = None
        self.figures: dict[str, float] = {}  # named as in StreamStatus
        self.error = ""
        self.owed = 0  # updates to run, unless the model settles first
        self.wanted_at = -math.inf
        self.rest_until = 0.0
        self.updated_at = self.update_seconds = 0.0
        self.updates = self.failed_updates = 0

    def touch(self, now: float) -> None:
        """Note new caches. However many come before the next update, they share it."""
        if not self.owed:
            self.rest_until = max(self.rest_until, now + _LEAST_REST)
        self.owed = _SETTLING_UPDATES

    def due_at(self, now: float) -> float:
        """At once for new caches, if workers pull the model. If only metrics see it, it rests."""
        if not self.owed:
            return math.inf
        if now - self.wanted_at > _WATCHED_SECONDS:
            return self.rest_until
        return now if self.owed == _SETTLING_UPDATES else self.updated_at + _SETTLING_PAUSE

    def record_update(self, now: float, seconds: float, error: str, owed: int) -> None:
        self.error, self.owed = error, max(self.owed, owed)
        self.updated_at = self.updated_at if error else now
        self.updates += 1
        self.failed_updates += bool(error)
        self.update_seconds += seconds
        self.rest_until = now + max(_LEAST_REST, _REST * seconds)

    def labels_with(self, cache: Cache) -> tuple[Label, ...]:
        """The stream's labels with this cache's, which is refused if they do not go together."""
        if not cache.memory or not cache.memory.labels:
            return self.labels
        labels = united(self.labels, cache.memory.labels)
        at_most("the number of classes", len(labels), MAX_OUTPUTS)
        return labels

    def weight(self, cache: Cache, clock: int) -> float:
        settings = self.spec.settings
        return age_weight(max(clock - cache.clock, 0), settings.half_life, settings.max_age)

    def has_faded(self, cache: Cache) -> bool:
        tracking = self.spec.settings.half_life is not None
        return tracking and self.weight(cache, self.clock) < 2.0**-FADED

    def memories(self, caches: Caches, clock: int) -> dict[str, Memory]:
        """The memories that still count, with their ages in their weights."""
        return {
            slot: replace(cache.memory, summary=cache.memory.summary.faded(weight))
            for slot, cache in caches.items()
            if cache.memory and (weight := self.weight(cache, clock)) * cache.memory.summary.weight
        }

    @abstractmethod
    def update(self, caches: Caches, clock: int) -> bool:
        """Move the live model. Returns whether it has settled."""

    @abstractmethod
    def solve(self, caches: Caches, clock: int) -> Subspace | Head:
        """The best answer from these caches."""

    @abstractmethod
    def finish(self, answer: Subspace | Head) -> None:
        """Keep the final figures, and let the model go."""

    def _no_rows(self) -> IncompleteError:
        return IncompleteError(f"stream {self.spec.name!r} has no rows yet")


class SubspaceStream(Stream):
    def __init__(self, spec: StreamSpec, settings: SubspaceSettings) -> None:
        super().__init__(spec)
        self.settings = settings
        self.figures["rank"] = settings.rank
        self._tracker: Tracker | None = None

    def update(self, caches: Caches, clock: int) -> bool:
        start = self.live if isinstance(self.live, LiveBasis) else None
        self._tracker = self._tracker or Tracker(self.settings, start)
        if self.settings.rule == "plain":
            gradients = [
                (cache.gradient.count * self.weight(cache, clock), cache.gradient.matrix)
                for cache in caches.values()
                if isinstance(cache.gradient, Gradient)
            ]
            parts = [cache.memory.summary for cache in caches.values() if cache.memory]
            live = self._tracker.follow_gradients(gradients, parts)
        else:
            parts = [memory.summary for memory in self.memories(caches, clock).values()]
            live = self._tracker.follow_summaries(parts)
        if live.version:
            self.live = live
            self._describe(
                polar.defect(live.basis), float(live.gram.trace()), live.variance, live.drift
            )
        return self.settings.rule == "plain" or live.drift < _SETTLED

    def solve(self, caches: Caches, clock: int) -> Subspace:
        if self.settings.rule == "summary":
            if not (parts := [memory.summary for memory in self.memories(caches, clock).values()]):
                raise self._no_rows()
            return solve(pool_within(parts, 8 * self.settings.size), self.settings)
        if self.live is None:
            self.update(caches, clock)
        parts = [cache.memory.summary for cache in caches.values() if cache.memory and cache.count]
        if not isinstance(self.live, LiveBasis) or not parts:
            raise self._no_rows()
        centre = pool_means(parts)[0]
        values, turn = descending_eigh(self.live.gram.to(centre.mean))
        return assemble(turn @ self.live.basis.to(turn), values, centre, self.settings)

    def finish(self, answer: Subspace | Head) -> None:
        self.live = self._tracker = None
        if isinstance(answer, Subspace):
            kept = float(answer.explained_variance.sum())
            self._describe(polar.defect(answer.components), kept, answer.total_variance, 0.0)

    def _describe(self, defect: float, kept: float, total: float, drift: float) -> None:
        self.figures = self.figures | {
            "orthogonality_defect": defect,
            "captured_variance": min(kept / total, 1.0) if total else 1.0,
            "reconstruction_error": max(total - kept, 0.0),
            "basis_drift": drift,
        }


class HeadStream(Stream):
    def __init__(self, spec: StreamSpec, settings: HeadSettings) -> None:
        super().__init__(spec)
        self.settings = settings
        self._learner: Learner | None = None
        self._remembered: dict[str, Memory | None] = {}

    def update(self, caches: Caches, clock: int) -> bool:
        live = self._step(caches, clock, self.settings.gain)
        return self.settings.gain == 1 or self.settings.loss != "squared" or live is None

    def solve(self, caches: Caches, clock: int) -> Head:
        if (live := self._step(caches, clock, 1.0)) is None:
            raise self._no_rows()
        return live.head.to_cpu()

    def finish(self, answer: Subspace | Head) -> None:
        self.live, self._learner, self._remembered = None, None, {}
        if isinstance(answer, Head):
            self._describe(answer)

    def _step(self, caches: Caches, clock: int, gain: float) -> LiveHead | None:
        start = self.live if isinstance(self.live, LiveHead) else None
        learner, self._learner = self._learner or Learner(self.settings, start), None
        held = {slot: cache.memory for slot, cache in caches.items()}
        changed = any(
            held.get(slot) is not self._remembered.get(slot) for slot in held | self._remembered
        )
        remembered, self._remembered = self._remembered, {}  # a failure starts both afresh
        if changed or not remembered:
            learner.remember(self.memories(caches, clock))
        found = {slot: cache.gradient for slot, cache in caches.items()}
        live = learner.step(
            {slot: g for slot, g in found.items() if isinstance(g, HeadGradient)}, gain
        )
        if not (all_finite(live.head.affine()) and all_finite(live.iterate.affine())):
            raise ArithmeticError("the head overflowed")
        self._learner, self._remembered = learner, held
        if not live.version:
            return None
        self.live = live
        self._describe(live.head)
        return live

    def _describe(self, head: Head) -> None:
        names = ("excited_rank", "smallest_singular_value", "loss")
        self.figures = {name: getattr(head, name) for name in names}


def new_stream(spec: StreamSpec) -> Stream:
    if isinstance(spec.settings, HeadSettings):
        return HeadStream(spec, spec.settings)
    return SubspaceStream(spec, spec.settings)
