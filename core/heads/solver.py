"""Solving for a head on one set of memories. Building a solver is dear, and a step is cheap."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.devices import mapped
from eigenstream.core.heads.excitation import ExactFit, Excitation, exact_fit, excitation_of
from eigenstream.core.heads.live import LiveHead
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.pooled import Pooled
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.ridge import Regression
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import relabelled, united
from eigenstream.core.heads.validation.score import Tally, validate_exact
from eigenstream.core.linalg.gram_schmidt import correct
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.method import Contributions
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.transfers import to_device


class Solver(ABC):
    """Pools the memories under one list of labels.

    A `hurried` one may keep the last solver's choice of ridge.
    """

    def __init__(
        self, settings: HeadSettings, given: Contributions, live: LiveHead, *, hurried: bool
    ) -> None:
        self.settings = settings
        memories = {name: part.statistics for name, part in given.items() if part.statistics}
        self.labels = united(live.head.labels, *(memory.labels for memory in memories.values()))
        aligned = {
            name: (memory.relabelled(self.labels), given[name].age_weight)
            for name, memory in memories.items()
            if given[name].weight
        }
        self._held = _identities(given)
        self._marks = [_marks(memory) for memory in memories.values()]  # so that no id is reused
        earlier = live.solver.pooled.choice if hurried and live.solver else None
        self.pooled: Pooled = Pooled(settings, aligned, self.labels, earlier)

    def stands_for(self, contributions: Contributions) -> bool:
        """Whether these hold the very memories that it was built from."""
        return _identities(contributions) == self._held

    def adopt(self, live: LiveHead) -> LiveHead:
        """The same heads, with this solver's labels, device and figures."""
        figures, device = self._figures(), self.pooled.summary.mean.device

        def renewed(head: Head) -> Head:
            parts = (to_device(part, device) for part in (head.weight, head.bias))
            weight, bias = (relabelled(part, head.labels, self.labels) for part in parts)
            count = self.pooled.summary.count
            return Head(weight, bias, labels=self.labels, count=count, loss=head.loss, **figures)

        heads = renewed(live.head), renewed(live.iterate)
        unread = mapped(live.unread, partial(to_device, device=device))
        new = LiveHead(live.version, *heads, live.version + 1, solver=self)
        return replace(new, averaged=live.averaged, unread=unread)

    @abstractmethod
    def step(self, contributions: Contributions, live: LiveHead) -> LiveHead:
        """It makes no wait, and so cannot raise on an overflow. The iterate then stays."""

    def answer(self, contributions: Contributions, live: LiveHead) -> Head:
        """The live head, with its score."""
        head, tally = live.checked().head, self._tally(contributions, live)
        sampled = tally.commonest / tally.weight if tally and tally.commonest else None
        head = replace(head, majority_share=self.pooled.majority_share() or sampled)
        if self.settings.multilabel:
            head = replace(head, labels=tuple(range(self.settings.outputs)), multilabel=True)
        if tally is None:
            return head
        return replace(head, validation_score=tally.score, logit_scale=tally.logit_scale)

    @cached_property
    def excitation(self) -> Excitation:
        with isolated():
            return excitation_of(self.pooled.spectra.raw)

    @property
    def regression(self) -> Regression | None:
        """What a worker needs to score the head on its own rows."""
        return self.pooled.validatable

    def _figures(self) -> dict[str, Any]:
        spectra = self.pooled.spectra
        rank, weakest = len(spectra.raw.variances), spectra.weakest
        return {"mean": spectra.raw.mean, "excited_rank": rank, "smallest_singular_value": weakest}

    def _tally(self, contributions: Contributions, live: LiveHead) -> Tally | None:
        return self.pooled.tally(tallies(contributions))

    def _moved_to(self, live: LiveHead, weight: Tensor, bias: Tensor, rows: Summary) -> LiveHead:
        """With the squared error on these rows as its loss."""
        iterate, finite = finite_step(live.iterate, weight, bias)
        mixing = torch.cat([iterate.weight, -identity(weight)], 1)
        mixed = mixing @ rows.matrix.double().T
        spread = (mixed * (mixing if rows.dense else mixed)).sum()
        loss = (spread + (mixing @ rows.mean + iterate.bias).square().sum()).clamp_min(0)
        return replace(
            live, version=live.version + 1, head=iterate, iterate=iterate, unread=(loss, finite)
        )


class RidgeSolver(Solver):
    """For the condensed memory under squared loss."""

    def step(self, contributions: Contributions, live: LiveHead) -> LiveHead:
        return self._moved_to(live, *self.pooled.regression.affine(), self.pooled.summary)

    def _figures(self) -> dict[str, Any]:
        regression, ridge = self.pooled.regression, self.settings.ridge
        ridges = regression.ridges.tolist() if ridge is None else [ridge]
        chosen = {"ridge": one_or_all(ridges)}
        return super()._figures() | chosen | {"standardised": regression.spectrum.standardised}


class ExactSolver(Solver):
    """For the selected memory: Gram-Schmidt on the samples, and the correction."""

    def __init__(
        self, settings: HeadSettings, given: Contributions, live: LiveHead, *, hurried: bool
    ) -> None:
        super().__init__(settings, given, live, hurried=hurried)
        samples: Tensor = torch.cat(self.pooled.samples)
        old, self._samples = live.solver, samples
        known = isinstance(old, ExactSolver) and old._samples.device == samples.device
        if isinstance(old, ExactSolver) and known and old._samples.equal(samples):
            self._fit: ExactFit = old._fit
        else:
            self._fit = exact_fit(samples, settings)
        self._rows = Summary.of(samples) if len(samples) else self.pooled.summary

    def step(self, contributions: Contributions, live: LiveHead) -> LiveHead:
        fit = self._fit
        weight = correct(live.iterate.weight, fit.excitation.basis, fit.targets, 1.0)
        return self._moved_to(live, weight, fit.target_mean - weight @ fit.mean, self._rows)

    @cached_property
    def excitation(self) -> Excitation:
        return self._fit.excitation

    @property
    def regression(self) -> None:
        return None

    def _figures(self) -> dict[str, Any]:
        fit = self._fit
        rank = len(fit.excitation.spread)
        return {"mean": fit.mean, "excited_rank": rank, "smallest_singular_value": fit.weakest}

    def _tally(self, contributions: Contributions, live: LiveHead) -> Tally | None:
        own = validate_exact(live.head, self.pooled.repeats, self.settings)
        return own or self.pooled.workers_tally(tallies(contributions))


def _marks(memory: Memory) -> tuple[object, ...]:
    """Small parts that are made anew whenever a memory changes, and so can stand for it."""
    return memory.summary.mean, memory.validation, memory.samples


def _identities(contributions: Contributions) -> dict[str, tuple[object, ...]]:
    return {
        name: (*map(id, _marks(memory)), memory.count, memory.weight, part.weight > 0)
        for name, part in contributions.items()
        if (memory := part.statistics)
    }


def tallies(contributions: Contributions) -> dict[str, Tally]:
    found = ((name, part.measurement) for name, part in contributions.items() if part.weight)
    return {name: each.tally for name, each in found if each and each.tally}


def one_or_all(ridges: Sequence[float]) -> float | tuple[float, ...]:
    return tuple(ridges) if len(ridges) > 1 else ridges[0]


def finite_step(old: Head, weight: Tensor, bias: Tensor) -> tuple[Head, Tensor]:
    """The head with this weight and bias if they are finite, and whether they are."""
    finite = bias.isfinite().all()  # every weight has gone into it
    new = replace(old, weight=weight.where(finite, old.weight), bias=bias.where(finite, old.bias))
    return new, finite


def identity(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype, device=like.device)
