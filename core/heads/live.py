"""A head while it learns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigenstream.core.heads.excitation import Excitation
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.ridge import Regression
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.fit import Verdict
from eigenstream.core.heads.softmax.trials import Trial
from eigenstream.core.transfers import to_host

if TYPE_CHECKING:
    from eigenstream.core.heads.solver import Solver


@dataclass(frozen=True)
class LiveHead:
    """One version of a head."""

    version: int
    head: Head  # under streamed cross-entropy, a running average of the iterates
    iterate: Head  # where the next gradients should be taken
    built: int  # the version at which the memory last changed
    # In a cross-entropy fit: what the workers are to measure next, or else how the fit ended.
    trial: Trial | None = None
    verdict: Verdict | None = None
    # What a worker has been sent on request. Where there is a solver, that has them.
    sent_excitation: Excitation | None = None
    sent_regression: Regression | None = None
    # The rest stays in the process that takes the steps.
    solver: Solver | None = None
    averaged: float = 0.0  # how many iterates `head` is the average of
    # The last step's loss and whether it was finite, until `checked` reads them from the device.
    unread: tuple[Tensor, Tensor] | None = None

    @classmethod
    def start(cls, settings: HeadSettings) -> LiveHead:
        weight = torch.zeros(settings.outputs, settings.width, dtype=torch.float64)
        head = Head(weight, weight.new_zeros(len(weight)), weight.new_zeros(settings.width))
        return cls(0, head, head, 0)

    @property
    def excitation(self) -> Excitation | None:
        return self.solver.excitation if self.solver else self.sent_excitation

    def checked(self) -> LiveHead:
        """With the last step's loss in `head`, at one wait. It raises if that step overflowed."""
        if self.unread is None:
            return self
        loss, finite = to_host(self.unread)
        if not finite:
            raise ArithmeticError("the head overflowed")
        return replace(self, head=replace(self.head, loss=float(loss)), unread=None)
