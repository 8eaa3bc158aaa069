"""The method that learns a linear head."""

from dataclasses import replace
from typing import Any, ClassVar

from eigenstream.core.footprint import Footprint, Load
from eigenstream.core.heads.accumulators.base import HeadAccumulator
from eigenstream.core.heads.accumulators.condensed import CondensedMemory
from eigenstream.core.heads.accumulators.gradient import GradientMemory
from eigenstream.core.heads.accumulators.selected import SelectedMemory
from eigenstream.core.heads.footprint import head_footprint
from eigenstream.core.heads.live import LiveHead
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.solver import SoftmaxSolver
from eigenstream.core.heads.solver import ExactSolver, RidgeSolver
from eigenstream.core.heads.targets import Label, refuse_one_class, united
from eigenstream.core.heads.validation.sample import SIZE
from eigenstream.core.method import Contributions, Method


class HeadMethod(Method[HeadSettings, LiveHead, Head]):
    """Workers push a memory and, under cross-entropy, a gradient. The answer is the live head."""

    kind = "head"
    iterative = True
    hurried: ClassVar[bool] = False

    def accumulator(self) -> HeadAccumulator:
        if self.settings.memory == "selected":
            return SelectedMemory(self.settings)
        squared = self.settings.loss == "squared"
        return CondensedMemory(self.settings) if squared else GradientMemory(self.settings)

    def step(self, contributions: Contributions, live: LiveHead | None) -> LiveHead:
        live = live or LiveHead.start(self.settings)
        if live.solver and live.solver.stands_for(contributions):
            live = live.solver.step(contributions, live)
            return live if self.hurried else live.checked()
        condensed = RidgeSolver if self.settings.loss == "squared" else SoftmaxSolver
        kind = ExactSolver if self.settings.memory == "selected" else condensed
        solver = kind(self.settings, contributions, live, hurried=self.hurried)
        return solver.step(contributions, solver.adopt(live)).checked()

    def solve(self, contributions: Contributions, live: LiveHead) -> Head:
        refuse_one_class(live.head.labels)
        head = live.solver.answer(contributions, live) if live.solver else live.checked().head
        return head.to_cpu()

    def footprint(self, load: Load) -> Footprint:
        return head_footprint(self.settings, load)

    @property
    def nbytes(self) -> int:
        return 8 * (self._columns + 1) ** 2 + self._sample_bytes

    @property
    def wire_bytes(self) -> int:
        return 4 * (self._columns + 1) ** 2 + self._sample_bytes  # one triangle travels

    @property
    def _columns(self) -> int:
        return self.settings.width + self.settings.outputs

    @property
    def _sample_bytes(self) -> int:
        return SIZE * (40 + (0 if self.settings.private else 4 * self._columns))

    def adopt(self, fixed: Any) -> Any:
        """No server can talk a worker into sending its rows."""
        private = self.settings.private or fixed.settings.private
        return replace(fixed, settings=replace(fixed.settings, private=private))

    def reconcile(self, shared: tuple[Label, ...] | None, statistics: Memory) -> tuple[Label, ...]:
        """The workers' labels must be of one type, and within the limit together."""
        return united(shared or (), statistics.labels)

    def figures(self, model: LiveHead | Head | None) -> dict[str, float]:
        head = model.head if isinstance(model, LiveHead) else model
        names = ("excited_rank", "smallest_singular_value", "loss")
        return {name: getattr(head, name) for name in names} if head else {}


class InProcessHeadMethod(HeadMethod):
    """For a worker that takes its own steps. One on an unchanged memory makes no wait.

    Whoever needs the loss, or to hear of an overflow, calls `LiveHead.checked`. A new solver may
    keep the last one's ridge: whoever needs it chosen afresh takes that one from the live head.
    """

    hurried = True
