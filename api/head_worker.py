"""Feeding a head's stream, for the estimators and for `MemoryCorrection`."""

from itertools import islice
from typing import cast

from torch import Tensor

from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.accumulator import HeadAccumulator
from eigenstream.core.heads.cross_entropy import batch_rows, gradient_rounds, rounds_for
from eigenstream.core.heads.method import InProcessHeadMethod
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.solver import LiveHead
from eigenstream.core.heads.targets import Classes, Targets, check_batch
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.coordinator import Coordinator
from eigenstream.runtime.local import LocalCoordinator

_ROUGH = 1.25  # the growth in rows after which a memory no longer whitens gradients well


class HeadWorker:
    """Decides when a head's memory is published, since each time costs an eigensolve."""

    def __init__(self, coordinator: Coordinator, name: str, settings: HeadSettings) -> None:
        self.settings, self._coordinator = settings, coordinator
        self.stream = coordinator.open(StreamSpec(name, InProcessHeadMethod(settings)))
        self.stream.pulls = self.stream.pulls_detail = True

    @property
    def memory(self) -> HeadAccumulator:
        return cast(HeadAccumulator, self.stream.accumulator)

    def observe(self, batch: Batch) -> None:
        """Take in a batch. If it is refused, nothing changes."""
        if self.settings.loss == "squared" or not isinstance(self._coordinator, LocalCoordinator):
            self.stream.add(batch)
            return
        # No server takes steps meanwhile, so take one for each gradient that the batch can give.
        check_batch(batch, self.settings)
        size = batch_rows(self.settings.width)
        for own in (slice(start, start + size) for start in range(0, len(batch.rows), size)):
            self.stream.add(Batch(batch.rows[own], batch.targets[own], finite=True))
            self._update(publish=self.memory.count > _ROUGH * self.stream.pending.count)

    def fit(self, features: Tensor, targets: Targets, passes: int | None) -> None:
        """Take in rows that can be read again, in any order."""
        self.stream.add(Batch(features, targets))
        self._update(publish=True)
        if self.settings.loss == "cross-entropy" and isinstance(targets, Classes):
            count, stream, whole = len(features), self.stream, (features, targets)
            rounds = gradient_rounds(lambda: [whole], count, lambda: stream.live.iterate)
            for gradient in islice(rounds, rounds_for(count, self.settings.width, passes)):
                stream.publish_parts(gradient=gradient)
                self._update(publish=False)
            self._check()

    def live(self, *, fresh: bool) -> LiveHead | None:
        """The head of every row so far or, if not `fresh`, of nearly all of them.

        Only a fresh one is sure to have been checked for an overflow, and to have its loss.
        """
        published = self.stream.pending.count
        if fresh:
            self.stream.publish()
            self._coordinator.catch_up()
        self._update(publish=not published or self.memory.outgrown(published))
        if fresh:
            self._check()
        live: LiveHead | None = self.stream.live
        return live

    def _update(self, *, publish: bool) -> None:
        if publish:
            self.stream.publish()
        self._coordinator.latest(self.stream.spec.name)

    def _check(self) -> None:
        if (live := self.stream.live) and live.unread:
            self.stream.live = live.checked()
