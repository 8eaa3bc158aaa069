"""One stream on one worker: what the computing thread offers, and what the server has answered."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from eigenstream.core.heads.cross_entropy import HeadGradient
from eigenstream.core.heads.memory import Memory, Recorder
from eigenstream.core.subspace.accumulator import Condenser
from eigenstream.core.subspace.gradient import Gradient, Plain
from eigenstream.core.subspace.in_memory import new_condenser
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.tracking import LiveBasis
from eigenstream.proto.caches import Cache
from eigenstream.proto.models import Live
from eigenstream.proto.streams import StreamSpec

log = logging.getLogger("eigenstream")
Source = Recorder | Condenser | Memory


def _memory_of(source: Source) -> Memory:
    if isinstance(source, Condenser):
        return Memory(source.summary())
    return source.memory() if isinstance(source, Recorder) else source


@dataclass(frozen=True)
class Offer:
    """A snapshot for the background thread, which does the work of summarising it."""

    source: Source | None = None
    aged: int = 0  # the other workers' rows that the memory has faded by
    gradient: Gradient | HeadGradient | None = None
    codes: Summary | None = None
    stamps: Mapping[str, int] = field(default_factory=dict)  # of each part, to tell what is new

    def cache(self, sent: Mapping[str, int], origin: int) -> Cache | None:
        """The parts that are not among those sent, or None if there are none."""
        if not (new := {part for part, stamp in self.stamps.items() if sent.get(part) != stamp}):
            return None
        memory = _memory_of(self.source) if self.source and "memory" in new else None
        return Cache(
            memory=memory,
            clock=origin + self.aged + memory.summary.count if memory else 0,
            gradient=self.gradient if "gradient" in new else None,
            codes=self.codes if "codes" in new else None,
        )


class Feed:
    def __init__(self, spec: StreamSpec, *, pulls: bool = False) -> None:
        self.spec = spec
        # Written by the computing thread.
        self.offer = Offer()
        self.pulls, self.pulls_basis = pulls, False
        self.seconds, self.dropped = 0.0, 0
        self._aged = 0
        # Written by the background thread.
        self.live: Live | None = None
        self.origin: int | None = None  # the other workers' rows when this one joined
        self.others = 0  # and their rows since

    def take_age(self) -> int:
        """The other workers' rows since this was last asked. The caller fades by them."""
        rows = max(self.others - self._aged, 0)
        self._aged += rows
        return rows

    def offer_memory(self, source: Source) -> None:
        gradient, codes = self.offer.gradient, self.offer.codes
        self.offer = Offer(source, self._aged, gradient, codes, self._stamp("memory"))

    def offer_gradient(self, gradient: Gradient | HeadGradient) -> None:
        self.offer = replace(self.offer, gradient=gradient, stamps=self._stamp("gradient"))

    def offer_codes(self, codes: Summary) -> None:
        self.offer = replace(self.offer, codes=codes, stamps=self._stamp("codes"))

    def restore(self, cache: Cache) -> None:
        """Offer again what a slot held, in case the server loses it."""
        if cache.memory:
            self.offer_memory(cache.memory)
        if cache.gradient:
            self.offer_gradient(cache.gradient)
        if cache.codes:
            self.offer_codes(cache.codes)

    def _stamp(self, part: str) -> dict[str, int]:
        return {**self.offer.stamps, part: self.offer.stamps.get(part, 0) + 1}


class SubspaceFeed(Feed):
    def __init__(self, spec: StreamSpec, *, shuffled: bool = False) -> None:
        self.settings = spec.subspace_settings
        super().__init__(spec, pulls=self.settings.rule == "plain")
        self.condenser = new_condenser(self.settings, shuffled=shuffled)

    def absorb(self, rows: Tensor, keep: Tensor | None = None, *, strict: bool = False) -> None:
        """Take in a model's batch or, if `strict`, a file's rows, which must all be finite."""
        began, condenser = time.perf_counter(), copy.copy(self.condenser)
        if self.others:
            condenser.age(self.take_age())
        if type(condenser) is Plain and isinstance(live := self.live, LiveBasis):
            condenser.aim(live.basis, live.mean)
        if strict:
            condenser = condenser.extended(rows)
        else:
            condenser.absorb(rows, keep, at_once=True)
        if condenser.dropped and not self.dropped:
            log.warning(
                "%r: left out %d rows that hold NaN or infinity; any more are only counted",
                self.spec.name,
                condenser.dropped,
            )
        self.condenser, self.dropped = condenser, condenser.dropped
        self.offer_memory(condenser)
        if type(condenser) is Plain and condenser.gradient:
            self.offer_gradient(condenser.gradient)
        self.seconds += time.perf_counter() - began

    def restore(self, cache: Cache) -> None:
        super().restore(cache)
        if cache.memory:
            self.condenser.restore(cache.memory.summary)
