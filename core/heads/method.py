"""The method that learns a linear head."""

from eigenstream.core.heads.accumulator import (
    CondensedMemory,
    GradientMemory,
    HeadAccumulator,
    SelectedMemory,
)
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.solver import HeadSolver, LiveHead
from eigenstream.core.heads.targets import Label, united
from eigenstream.core.linalg.precision import all_finite
from eigenstream.core.method import Contributions, Method


class HeadMethod(Method[HeadSettings, LiveHead, Head]):
    """Workers push a memory and, under cross-entropy, a gradient. The answer is the live head."""

    kind = "head"
    iterative = True

    def accumulator(self) -> HeadAccumulator:
        if self.settings.memory == "selected":
            return SelectedMemory(self.settings)
        squared = self.settings.loss == "squared"
        return CondensedMemory(self.settings) if squared else GradientMemory(self.settings)

    def step(self, contributions: Contributions, live: LiveHead | None) -> LiveHead:
        live = live or LiveHead.start(self.settings)
        if (solver := live.solver) is None or not solver.stands_for(contributions):
            solver = HeadSolver(self.settings, contributions, live)
            live = solver.adopt(live)
        live = solver.step(contributions, live)
        if not all_finite(live.head.affine()):
            raise ArithmeticError("the head overflowed")
        return live

    def solve(self, contributions: Contributions, live: LiveHead) -> Head:
        return live.head.to_cpu()

    @property
    def nbytes(self) -> int:
        return 8 * (self.settings.width + self.settings.outputs + 1) ** 2

    @property
    def wire_bytes(self) -> int:
        return self.nbytes // 2  # one triangle travels

    def reconcile(self, shared: tuple[Label, ...] | None, statistics: Memory) -> tuple[Label, ...]:
        """The workers' labels must be of one type, and within the limit together."""
        return united(shared or (), statistics.labels)

    def figures(self, model: LiveHead | Head | None) -> dict[str, float]:
        head = model.head if isinstance(model, LiveHead) else model
        names = ("excited_rank", "smallest_singular_value", "loss")
        return {name: getattr(head, name) for name in names} if head else {}
