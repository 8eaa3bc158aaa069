"""What a head stream learns, checked against the stated limits when it is made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from eigenstream.core.checks import at_most, one_of, positive
from eigenstream.core.errors import InputError
from eigenstream.core.subspace.settings import MAX_EXACT_WIDTH

MAX_OUTPUTS = 4_096
Label = int | str
# A weight for each of some classes, or the one that gives all classes the same total.
ClassWeight = tuple[tuple[Label, float], ...] | Literal["balanced"]


@dataclass(frozen=True)
class HeadSettings:
    """The shape of a head, its loss, and what its workers remember."""

    width: int
    outputs: int = 0  # the number of regression targets or of flags, or 0 for one class a row
    loss: str = "squared"
    memory: str = "condensed"
    ridge: float | None = None  # None chooses it by cross-validation
    intercept: bool = True
    source: str = ""  # identifies the basis or backbone that made the features
    half_life: float | None = None
    max_age: float | None = None
    multilabel: bool = False  # whether the `outputs` targets are flags, each 0 or 1
    class_weight: ClassWeight = ()
    # Whether a push leaves out the sampled rows, as it does for a server that others may use.
    private: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        one_of("loss", self.loss, "squared", "cross-entropy")
        one_of("memory", self.memory, "condensed", "selected")
        positive(width=self.width, half_life=self.half_life, max_age=self.max_age)
        at_most("a head's width", self.width, MAX_EXACT_WIDTH - MAX_OUTPUTS)
        at_most("the number of targets", self.outputs, MAX_OUTPUTS)
        if self.ridge is not None and (np.ndim(self.ridge) or not 0 <= self.ridge < math.inf):
            raise InputError(f"the ridge must be one finite number, at least 0, not {self.ridge}")
        if self.multilabel and not self.outputs:
            raise InputError("a multi-label head needs a column of flags for each label")
        if self.class_weight and self.outputs:
            raise InputError("class_weight needs one class label a row")
        if self.memory == "selected" and self.class_weight:
            raise InputError("the selected memory fits its samples exactly, so it takes no weights")
        for label, weight in () if self.class_weight == "balanced" else self.class_weight:
            if not 0 <= weight < 1e30:
                raise InputError(f"class {label!r} has a negative or unusable weight: {weight}")
        if self.loss == "cross-entropy" and self.outputs and not self.multilabel:
            raise InputError("cross-entropy needs class labels, not regression targets")
        if self.memory == "selected" and (self.loss != "squared" or self.ridge):
            raise InputError("the selected memory fits its samples exactly: squared loss, no ridge")
        if self.max_age is not None and self.half_life is None:
            raise InputError("a maximum age needs a half-life")

    @property
    def balances_weight(self) -> bool:
        """Whether "balanced" evens out the classes' sample weights, and not their numbers of rows.

        scikit-learn's `LogisticRegression` does the first, and its `RidgeClassifier` the second.
        """
        return self.loss == "cross-entropy" or self.half_life is not None


def class_weight_of(given: Any) -> ClassWeight:
    """From scikit-learn's `class_weight`: None, "balanced", or a weight by label."""
    if given is None or (isinstance(given, str) and given == "balanced"):
        return "balanced" if given else ()
    if not isinstance(given, Mapping):
        raise InputError(f"class_weight is 'balanced' or a weight by label, not {given!r}")
    try:
        pairs = [(k if isinstance(k, str) else int(k), float(w)) for k, w in given.items()]
        return tuple(sorted(pairs))
    except (TypeError, ValueError):
        raise InputError("class_weight takes labels of one type, with a number for each") from None
