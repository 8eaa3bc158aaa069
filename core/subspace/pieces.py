"""Rows that are read a piece at a time and in order, such as an array on disk."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.errors import NonFiniteRowError
from eigenstream.core.linalg.precision import isolated, refuse_non_finite, working_type
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.in_memory import instead_of_sketch
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import ROWS_FOR_3K, SubspaceSettings
from eigenstream.core.subspace.sketch import Sketch
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.weighted import Weighing

PIECE_VALUES = 1 << 22
_SAMPLED = 16
Fit = tuple[SummaryRule, Accumulator[Summary], Subspace]  # as from `in_memory.fit`


class Pieces(ABC):
    """Its rows are counted, and sliced, with the leading axes flattened."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __len__(self) -> int:
        return math.prod(self.shape[:-1])

    @abstractmethod
    def __getitem__(self, span: slice) -> Tensor:
        """Some consecutive rows, on the CPU."""

    @abstractmethod
    def sample(self) -> list[bytes]:
        """The rows at `sampled_places`, once all have been read."""

    def spans(self) -> Iterator[slice]:
        """Pieces that are cheap to read, and cover the rows in order."""
        return spans(0, len(self), max(PIECE_VALUES // self.shape[-1], 1))

    def mapped(self, function: Callable[[Tensor], Tensor], *shape: int, strict: bool) -> Tensor:
        """A function that gives each row values of this shape. If `strict`, rows must be finite."""
        out = torch.empty(len(self), *shape, dtype=working_type(self.dtype), device="cpu")
        for span in self.spans():
            out[span] = values = function(rows := self[span])
            if strict:
                _at(span, refuse_non_finite, rows, values)
        return out.view(*self.shape[:-1], *shape)

    def codes(self, subspace: Subspace, *, whiten: bool, strict: bool) -> Tensor:
        rank = len(subspace.components)
        return self.mapped(lambda x: subspace.transform(x, whiten=whiten), rank, strict=strict)

    def split(self, subspace: Subspace) -> Iterator[tuple[Tensor, Tensor]]:
        """`Subspace.split` of each piece."""
        for span in self.spans():
            _at(span, refuse_non_finite, rows := self[span])
            yield subspace.split(rows)

    def feed(
        self, method: SummaryRule, accumulator: Accumulator[Summary], weights: Tensor | None
    ) -> Accumulator[Summary]:
        """An accumulator with these rows too. It may be the one given."""
        self._read(accumulator, weights)
        return accumulator

    @isolated()
    def fit(self, settings: SubspaceSettings, weights: Tensor | None, seed: int) -> Fit:
        """One pass for a covariance. A sketch takes one or three, and one more to measure it."""
        method = SummaryRule(settings)
        accumulator = method.accumulator(seed)
        if settings.exact:
            self._read(accumulator, weights)
            held = {"": Contribution(accumulator.snapshot())}
            return method, accumulator, method.solve(held, None)
        accumulator.restore(summary := self._sketched(settings, weights, seed))
        draft = method.draft({"": Contribution(summary)}, None)
        if covariance := instead_of_sketch(settings, summary, draft):
            return self.fit(covariance, weights, seed)
        its_weights = () if weights is None else (weights[span] for span in self.spans())
        codes = method.measure(draft, (self[span] for span in self.spans()), its_weights)
        held = {"": Contribution(summary, measurement=codes)}
        return method, accumulator, method.refine(held, None, draft)

    def _sketched(self, settings: SubspaceSettings, weights: Tensor | None, seed: int) -> Summary:
        sketch = cast(Sketch, SummaryRule(settings).accumulator(seed))
        self._read(sketch, weights)
        short = Weighing.of(len(self), weights).effective < ROWS_FOR_3K * settings.rank
        if short and sketch.count >= 3 * settings.height:  # fewer are only held, and lose nothing
            for last in (False, True):
                self._read(sketch := sketch.again(last=last), weights)
        return sketch.snapshot()

    def _read(self, accumulator: Accumulator[Summary], weights: Tensor | None) -> None:
        for span in self.spans():
            batch = Batch(self[span], weights=None if weights is None else weights[span])
            _at(span, accumulator.add, batch)


def sampled_places(count: int) -> NDArray[np.int64]:
    """Of the rows by which an array is known."""
    return np.arange(_SAMPLED) * (count - 1) // (_SAMPLED - 1)


def spans(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def _at(span: slice, function: Callable[..., None], *arguments: object) -> None:
    """Call it, and name a row that is not finite by its place among all the rows."""
    try:
        function(*arguments)
    except NonFiniteRowError as error:
        raise NonFiniteRowError(span.start + error.row) from None
