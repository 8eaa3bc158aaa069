"""Feeding a head's stream, for the estimators and for `MemoryCorrection`."""

import copy
from dataclasses import replace
from typing import cast

import torch

from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import InputError
from eigenstream.core.heads.accumulators.base import HeadAccumulator
from eigenstream.core.heads.batches import age_weights, check_batch, counted, parts_of, reweighted
from eigenstream.core.heads.findings import Findings
from eigenstream.core.heads.live import LiveHead
from eigenstream.core.heads.method import InProcessHeadMethod
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.fit import MOST_PASSES
from eigenstream.core.heads.softmax.gradient import batch_rows
from eigenstream.core.heads.softmax.trials import Examiner, block_rows
from eigenstream.core.heads.worker_side import next_findings
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.method import Contribution
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.coordinator import Coordinator
from eigenstream.runtime.local import LocalCoordinator

_ROUGH = 1.25  # the growth in rows after which a memory no longer whitens gradients well


class HeadWorker:
    """Decides when a head's memory is published, since each time costs an eigensolve."""

    def __init__(self, coordinator: Coordinator, name: str, settings: HeadSettings) -> None:
        self.settings, self._coordinator = settings, coordinator
        self.stream = coordinator.open(StreamSpec(name, InProcessHeadMethod(settings)))
        self.stream.pulls, self.stream.pulls_detail = True, "basis"
        self._answer: tuple[LiveHead, Head] | None = None

    @property
    def memory(self) -> HeadAccumulator:
        return cast(HeadAccumulator, self.stream.accumulator)

    def with_settings(self, settings: HeadSettings) -> "HeadWorker":
        """A worker in this process with the same rows. Only the ridge may differ."""
        if settings == self.settings:
            return self
        if replace(settings, ridge=self.settings.ridge) != self.settings:
            raise InputError("only the ridge may change between batches; call fit to start again")
        other = HeadWorker(LocalCoordinator(), self.stream.spec.name, settings)
        other.stream.restore(Contribution(self.memory.glance()))
        return other

    def observe(self, batch: Batch) -> None:
        """Take in a batch. If it is refused, nothing changes."""
        if self.settings.loss == "squared" or not isinstance(self._coordinator, LocalCoordinator):
            self.stream.add(batch)
            return
        # No server takes steps meanwhile, so take one for each gradient that the batch can give.
        check_batch(batch, self.settings)
        for part in parts_of(replace(batch, finite=True), batch_rows(self.settings.width)):
            self.stream.add(part)
            self._update(publish=self.memory.count > _ROUGH * self.stream.pending.count)

    def fit(self, batch: Batch, passes: int | None) -> None:
        """Take in rows that can be read again."""
        stream = self.stream
        stream.add(batch)
        self._update(publish=True)
        if self.settings.loss == "squared":
            return
        blocks = parts_of(
            counted(self._aged(batch)), block_rows(batch.rows, len(stream.live.head.bias))
        )
        examiner, findings = Examiner(lambda: blocks), Findings(passes=passes or MOST_PASSES)
        while not findings.verdict:
            stream.publish_parts(measurement=findings)
            self._update(publish=False)
            findings = next_findings(findings, stream.live, examiner) or findings
        self._check()
        # With these, a stream of further rows goes on from the fit's head.
        gradient = stream.live.solver.stationary(stream.live.head, findings.verdict)
        stream.publish_parts(measurement=Findings(verdict=findings.verdict), gradient=gradient)

    def live(self, *, fresh: bool) -> LiveHead | None:
        """The head of every row so far or, if not `fresh`, of nearly all of them.

        Only a fresh one is sure to have been checked for an overflow, and to have its loss.
        """
        published = self.stream.pending.count
        if fresh:
            self._choose_afresh(self.memory.count > published)
            self.stream.publish()
            self._coordinator.catch_up()
        self._update(publish=not published or self.memory.outgrown(published))
        if fresh:
            self._check()
        live: LiveHead | None = self.stream.live
        return live

    @isolated()
    def answer(self) -> Head | None:
        """The fresh head, with its score if this process has solved for it."""
        if not ((live := self.live(fresh=True)) and live.solver):
            return live.head if live else None
        if not self._answer or self._answer[0] is not live:
            self._answer = live, live.solver.answer({}, live)
        return self._answer[1]

    def _choose_afresh(self, grown: bool) -> None:
        """Keep the next solver from borrowing a ridge, and replace one that has."""
        if (live := self.stream.live) and live.solver and (grown or live.solver.pooled.borrowed):
            self.stream.live = replace(live, solver=None)
            self.stream.publish_parts(statistics=copy.copy(self.memory))

    def _aged(self, batch: Batch) -> Batch:
        """With the weights that its rows have in the memory."""
        if not (half_life := self.settings.half_life):
            return batch
        batch = counted(batch)
        ages = torch.arange(len(batch.rows) - 1, -1, -1, dtype=torch.float64, device="cpu")
        return reweighted(batch, age_weights(ages, half_life))

    def _update(self, *, publish: bool) -> None:
        if publish:
            self.stream.publish()
        self._coordinator.latest(self.stream.spec.name)

    def _check(self) -> None:
        if (live := self.stream.live) and live.unread:
            self.stream.live = live.checked()
