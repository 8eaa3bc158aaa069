"""What a head stream learns, checked against the stated limits when it is made."""

import math
from dataclasses import dataclass

from eigenstream.core.checks import at_most, one_of, positive
from eigenstream.core.errors import InputError
from eigenstream.core.subspace.settings import MAX_EXACT_WIDTH

MAX_OUTPUTS = 4_096


@dataclass(frozen=True)
class HeadSettings:
    """The shape of a head, its loss, and what its workers remember."""

    width: int
    outputs: int = 0  # the number of regression targets, or 0 for a classifier
    loss: str = "squared"
    memory: str = "condensed"
    ridge: float | None = None  # None chooses it by generalised cross-validation
    intercept: bool = True
    source: str = ""  # identifies the basis or backbone that made the features
    half_life: float | None = None
    max_age: float | None = None

    def __post_init__(self) -> None:
        one_of("loss", self.loss, "squared", "cross-entropy")
        one_of("memory", self.memory, "condensed", "selected")
        positive(width=self.width, half_life=self.half_life, max_age=self.max_age)
        at_most("a head's width", self.width, MAX_EXACT_WIDTH - MAX_OUTPUTS)
        at_most("the number of targets", self.outputs, MAX_OUTPUTS)
        if self.ridge is not None and not 0 <= self.ridge < math.inf:
            raise InputError(f"the ridge must be finite and at least 0, not {self.ridge}")
        if self.loss == "cross-entropy" and self.outputs:
            raise InputError("cross-entropy needs class labels, not regression targets")
        if self.memory == "selected" and (self.loss != "squared" or self.ridge):
            raise InputError("the selected memory fits its samples exactly: squared loss, no ridge")
        if self.max_age is not None and self.half_life is None:
            raise InputError("a maximum age needs a half-life")
