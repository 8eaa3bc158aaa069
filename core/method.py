"""`Method`: the maths of one kind of stream, from workers' contributions to a model.

One process, a group of ranks and a server all run a stream through these same calls.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

from eigenstream.core.accumulator import Accumulator
from eigenstream.core.errors import IncompleteError
from eigenstream.core.footprint import Footprint, Load
from eigenstream.core.linalg.precision import isolated

_NEGLIGIBLE = 1e-200  # a weight so near to underflow that others' ratios to it would be lost


class Settings(Protocol):
    """What every method's settings have. They are a frozen dataclass.

    A field with `compare=False` is one that tuning resolved, which a fit adopts from its job.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def width(self) -> int: ...
    @property
    def half_life(self) -> float | None: ...
    @property
    def max_age(self) -> float | None: ...


def age_weight(age: float, half_life: float | None, max_age: float | None = None) -> float:
    """2^(−age / half_life), and zero past the maximum age. Ages are in rows of the whole stream."""
    if max_age is not None and age > max_age:
        return 0.0
    return 1.0 if half_life is None else float(2.0 ** (-age / half_life))


@dataclass(frozen=True)
class Contribution:
    """What one worker knows of one stream. In an update, a part that is None stays as it was."""

    statistics: Any = None  # its accumulator's snapshot
    clock: int = 0  # the rows that the whole stream had taken in, as of that snapshot
    gradient: Any = None
    measurement: Any = None  # from a second pass over its rows
    age_weight: float = 1.0  # a factor on the statistics' weight

    @property
    def count(self) -> int:
        return self.statistics.count if self.statistics else 0

    @property
    def weight(self) -> float:
        return self.statistics.weight * self.age_weight if self.statistics else 0.0

    def updated(self, new: Contribution) -> Contribution:
        gradient, measurement = new.gradient or self.gradient, new.measurement or self.measurement
        return replace(new if new.statistics else self, gradient=gradient, measurement=measurement)

    def aged(self, clock: int, settings: Settings) -> Contribution:
        """With the weight that is left to it when the stream's clock reads `clock`."""
        weight = age_weight(max(clock - self.clock, 0), settings.half_life, settings.max_age)
        return self if weight == 1 else replace(self, age_weight=self.age_weight * weight)


Contributions = Mapping[str, Contribution]  # by worker, in a fixed order


@dataclass(frozen=True)
class Method[S: Settings, Live, Answer](ABC):
    """How a stream is accumulated, followed while it runs, and solved.

    A `Live` model is immutable and has a `version`, which each step raises. An `Answer` goes into
    a result, and has a `count`. The contributions given to these calls are already aged. At least
    one has weight, except that an iterative method is solved whenever it has a live model.
    """

    settings: S
    kind: ClassVar[str]  # names its encoding in `proto.streams.ENCODINGS`
    iterative: ClassVar[bool] = False  # whether `solve` needs a live model that is up to date

    @abstractmethod
    def accumulator(self) -> Accumulator[Any]:
        """An empty one, for a worker."""

    @abstractmethod
    def step(self, contributions: Contributions, live: Live | None) -> Live | None:
        """The live model after one more update. None stands for the start."""

    @abstractmethod
    def solve(self, contributions: Contributions, live: Live) -> Answer:
        """The best answer for all the rows. Only an iterative method can count on `live`."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """About how much memory one contribution takes."""

    @property
    def wire_bytes(self) -> int:
        return self.nbytes

    def footprint(self, load: Load) -> Footprint:
        """The memory that a server needs for such a stream."""
        return Footprint.around(self.nbytes, self.wire_bytes)

    def solve_from(
        self, contributions: Contributions, live: Live, start: Any
    ) -> tuple[Answer, Any]:
        """`solve`, and a start that will speed up the next one. The first one's start is None."""
        return self.solve(contributions, live), None

    def draft(self, contributions: Contributions, live: Live) -> Answer:
        """The answer that a fit's second pass starts from."""
        return self.solve(contributions, live)

    def refine(self, contributions: Contributions, live: Live, draft: Answer) -> Answer:
        """The answer after that pass."""
        return self.solve(contributions, live)

    def settled(self, live: Live) -> bool:
        """Whether another step on the same contributions would be wasted."""
        return True

    def adopt(self, fixed: Self) -> Self:
        """What a fit's worker runs, if it asked for this method and its job has `fixed`."""
        return fixed

    def reconcile(self, shared: Any, statistics: Any) -> Any:
        """What all workers have to agree on, with one more's statistics. It may refuse them."""
        return shared

    def figures(self, model: Live | Answer | None) -> dict[str, float]:
        """What the status and the metrics show, named as in the protocol's `StreamStatus`."""
        return {}


@dataclass(frozen=True)
class StreamState:
    """A stream at one moment, as a coordinator holds it. Every call of a method starts here."""

    name: str
    method: Method[Any, Any, Any]
    contributions: Contributions
    clock: int = 0
    live: Any = None

    @isolated()
    def step(self) -> Any:
        """The live model after one more update, if there are any rows to make it from."""
        aged = self._aged()
        return self.method.step(aged, self.live) if _has_weight(aged) else self.live

    @isolated()
    def solve(self, *, drafting: bool = False, draft: Any = None) -> Any:
        """The answer. A fit with two passes asks for a draft first, and then gives it back."""
        aged = self._solvable()
        if draft is not None:
            return self.method.refine(aged, self.live, draft)
        return (self.method.draft if drafting else self.method.solve)(aged, self.live)

    @isolated()
    def solve_from(self, start: Any) -> tuple[Any, Any]:
        """The answer and the next start. The last digits then depend on the earlier solves."""
        return self.method.solve_from(self._solvable(), self.live, start)

    def _solvable(self) -> Contributions:
        aged = self._aged()
        if not (self.live if self.method.iterative else _has_weight(aged)):
            raise IncompleteError(
                f"{self.name!r} has no rows yet, or only masked or non-finite ones"
            )
        return aged

    def _aged(self) -> Contributions:
        """If every worker lags the clock by too much to count, ages run from the newest one."""
        parts, settings = self.contributions, self.method.settings
        newest = max((part.clock for part in parts.values() if part.weight), default=self.clock)
        heard = age_weight(max(self.clock - newest, 0), settings.half_life, settings.max_age)
        clock = self.clock if heard > _NEGLIGIBLE else newest
        return {name: part.aged(clock, settings) for name, part in parts.items()}


def _has_weight(contributions: Contributions) -> bool:
    return any(part.weight for part in contributions.values())
