"""`MemoryRegressor`: a head for real targets, as a scikit-learn estimator."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_array
from torch import Tensor

from eigenstream.arrays import (
    like,
    rows_of,
)
from eigenstream.core.accumulator import Batch
from eigenstream.core.merging import Part
from eigenstream.core.subspace.result import Subspace
from eigenstream.estimators.base import MemoryEstimator, batch_weights, flat_targets
from eigenstream.store.arrays import tensor_of


class MemoryRegressor(RegressorMixin, MemoryEstimator):  # type: ignore[misc]
    """Ridge regression, with any number of outputs, on rows that come in any order.

    Its arguments are those of `MemoryClassifier`.
    """

    def __init__(
        self,
        *,
        ridge: float | None = None,
        memory: str = "condensed",
        fit_intercept: bool = True,
        half_life: float | None = None,
        subspace: Subspace | None = None,
    ) -> None:
        self.ridge = ridge
        self.memory = memory
        self.fit_intercept = fit_intercept
        self.half_life = half_life
        self.subspace = subspace

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._take(X, y, sample_weight, afresh=True)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._take(X, y, sample_weight, afresh=False)

    def _take(self, X: Any, y: Any, sample_weight: Any, *, afresh: bool) -> Self:
        rows = rows_of(X)
        floats = [np.float64, np.float32]
        values = check_array(
            flat_targets(y, rows), ensure_2d=False, ensure_all_finite=False, dtype=floats
        )
        targets = tensor_of(values if values.ndim == 2 else values[:, None])
        weights = batch_weights(sample_weight, rows, afresh=afresh)
        self._learn(X, y, Batch(rows.flatten(0, -2), targets, weights=weights), afresh=afresh)
        self._one_axis = values.ndim == 1
        return self

    def _hold(self, total: Part, sources: Sequence[Self]) -> None:
        super()._hold(total, sources)
        self._one_axis = sources[0]._one_axis

    score = MemoryEstimator.score

    def predict(self, X: Any) -> Any:
        scores = self._scores(X)
        return like(X, scores[..., 0] if self._one_axis else scores)

    def _per_output(self, values: Tensor) -> Tensor:
        return values[0] if self._one_axis else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
