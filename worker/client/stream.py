"""One stream on one worker: what it has accumulated, published and heard."""

import copy
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any

from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.devices import CPU, moved
from eigenstream.core.method import Contribution
from eigenstream.core.trail import Digest, Trail
from eigenstream.core.transfers import Marker, on_default_stream
from eigenstream.proto.streams import StreamSpec

log = logging.getLogger("eigenstream")
Stamps = dict[str, int]  # how many times each part of a contribution has been published


@dataclass(frozen=True)
class PendingContribution:
    """A contribution whose snapshot is left to whoever sends it, often a background thread."""

    # Named as in a `Contribution`, but the statistics are a copy of the accumulator.
    parts: dict[str, Any]
    stamps: Stamps
    aged: int = 0  # the other workers' rows that the statistics have faded by
    ready: Marker = field(default=Marker(None))  # once the device has passed this
    trail: Trail | None = None  # of the statistics' rows

    @property
    def count(self) -> int:
        return self.parts["statistics"].count if "statistics" in self.parts else 0

    @property
    def digest(self) -> Digest | None:
        return self.trail.digest(self.count) if self.trail else None

    def since(self, sent: Stamps, origin: int = 0) -> Contribution | None:
        """The parts that are newer than those sent, or None if there are none.

        They are on the host, and a GPU makes them beside the model's work. `origin` is the stream's
        clock when this worker joined.
        """
        with self.ready.aside():
            new: Contribution | None = moved(self._new(sent, origin, methodcaller("snapshot")), CPU)
        return new

    def here(self, sent: Stamps) -> Contribution | None:
        """`since` for this process's own use: on the rows' device, and with no wait for it."""
        self.ready.wait_on_device()
        return self._new(sent, 0, methodcaller("glance"))

    def _new(self, sent: Stamps, origin: int, take: Callable[[Any], Any]) -> Contribution | None:
        new = {part: self.parts[part] for part, n in self.stamps.items() if sent.get(part) != n}
        if accumulator := new.get("statistics"):
            new |= {"statistics": take(accumulator), "clock": origin + self.aged + self.count}
        return Contribution(**new) if new else None


class WorkerStream:
    """Feeds an accumulator. A coordinator, or a shard's uplink, takes what it publishes."""

    def __init__(self, spec: StreamSpec) -> None:
        self.spec = spec
        # Written by the computing thread.
        self.accumulator = spec.method.accumulator()
        self.pending = PendingContribution({}, {})
        self.pulls = False  # whether to ask a server for the live model
        self.pulls_detail = ""  # and for which part of it that only some workers need
        self.seconds, self.dropped = 0.0, 0
        self._aged, self._unpublished = 0, False
        self.trail: Trail | None = None  # only a live job's server has a use for one
        self.restored = 0  # the rows that it began with
        self.history: object = None  # one object for streams that have had the very same rows
        # Written by whoever hears from the other workers.
        self.live: Any = None
        self.others = 0  # their rows since this one joined

    def add(self, batch: Batch) -> None:
        """Take in a batch. A new gradient is published at once, as it soon goes stale."""
        began, accumulator = time.perf_counter(), self.accumulator
        gradient = accumulator.gradient
        if (others := self.others) > self._aged:
            accumulator.fade(others - self._aged)
            self._aged = others
        # Queued first, so that whatever waits for the accumulator has waited for this too.
        trail = self.trail and self.trail.after(batch, accumulator.count)
        accumulator.add(batch, self.live)
        self.trail = trail
        self._unpublished, self.history = True, object()
        if accumulator.gradient is not gradient:
            self.publish_parts(gradient=accumulator.gradient)
        self._report(began)

    def capture(self, rows: Tensor, mask: Tensor | None) -> None:
        """Add and publish one forward's activations. A bad row must not stop the model."""
        self.settle()
        with on_default_stream(rows.device):
            self.add(Batch(rows, mask=mask, at_once=True, strict=False))
            self.publish()

    def mirror(self, twin: "WorkerStream") -> None:
        """In place of `capture`, take over the state of a stream that has had the same rows."""
        began, self._aged, self.history = time.perf_counter(), twin._aged, twin.history
        self.accumulator, self._unpublished = copy.copy(twin.accumulator), True
        self.trail = twin.trail
        with on_default_stream(self.accumulator.device):
            self.publish()
        self._report(began)

    def settle(self) -> None:
        """Finish the last batch that was captured. What is published still means the same."""
        if (accumulator := self.accumulator).unsettled:
            began = time.perf_counter()
            with on_default_stream(accumulator.device):
                accumulator.settle()
                parts = self.pending.parts | {"statistics": copy.copy(accumulator)}
                self.pending = replace(self.pending, parts=parts, ready=Marker(accumulator.device))
            self._report(began)

    def publish(self) -> None:
        """Offer the statistics of every row so far."""
        if self._unpublished:
            self._unpublished = False
            self.publish_parts(statistics=copy.copy(self.accumulator))

    def publish_parts(self, **parts: Any) -> None:
        old = self.pending
        stamps = old.stamps | {part: old.stamps.get(part, 0) + 1 for part in parts}
        aged, trail = (self._aged, self.trail) if "statistics" in parts else (old.aged, old.trail)
        ready = Marker(self.accumulator.device)
        self.pending = PendingContribution(old.parts | parts, stamps, aged, ready, trail)

    def restore(self, held: Contribution, trail: Trail | None = None) -> None:
        """Go on from an earlier contribution, and offer it again in case it has been lost."""
        if held.statistics:
            self.accumulator.restore(held.statistics)
            self.restored, self.trail = held.count, trail
            self._unpublished, self.history = True, object()
            self.publish()
        parts = {"gradient": held.gradient, "measurement": held.measurement}
        self.publish_parts(**{name: part for name, part in parts.items() if part})

    def _report(self, began: float) -> None:
        if (dropped := self.accumulator.dropped) and not self.dropped:
            message = "%r: left out %d rows that hold NaN or infinity; any more are only counted"
            log.warning(message, self.spec.name, dropped)
        self.seconds, self.dropped = self.seconds + time.perf_counter() - began, dropped
