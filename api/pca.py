"""`eigenstream.PCA`: the same core, in process, as a scikit-learn estimator."""

import copy
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from torch import Tensor

from eigenstream.arrays import blank, like, match_features, rows_of, weights_of
from eigenstream.core.accumulator import Accumulator, Batch
from eigenstream.core.errors import InputError
from eigenstream.core.linalg.precision import refuse_non_finite, working_type
from eigenstream.core.method import Contribution, StreamState
from eigenstream.core.subspace.in_memory import fit
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceOptions, SubspaceSettings
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.weighted import Tally
from eigenstream.core.weights import refuse_weightless
from eigenstream.store.results import ROWS_STREAM, Result


@dataclass
class _Fitted:
    """All that a fitted estimator holds. Each fit or batch makes a new one."""

    method: SummaryRule
    accumulator: Accumulator[Summary]
    measured: Subspace | None  # the subspace, if `fit` has made it
    kind: Tensor | None  # attributes are tensors on this one's device, or else arrays
    tally: Tally | None = None  # of all the rows, if any had weights

    @cached_property
    def subspace(self) -> Subspace:
        """Solved only when first needed, so that a stream of small batches pays for it once."""
        found = self.measured or self._solved()
        return self.tally.unbiased(found) if self.tally and self.method.settings.center else found

    @property
    def weighed(self) -> Tally:
        return self.tally or Tally.of(self.accumulator.count, None)

    def _solved(self) -> Subspace:
        held = {"": Contribution(self.accumulator.glance())}
        found: Subspace = StreamState(ROWS_STREAM, self.method, held).solve()
        return found


def _weighted_rows(X: Any, sample_weight: Any, least: int) -> tuple[Tensor, Tensor | None]:
    rows = rows_of(X, least=least)
    return rows.flatten(0, -2), weights_of(sample_weight, rows)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Principal components of NumPy arrays or tensors, whose leading axes are flattened.

    Args:
        n_components: How many to keep, a share of the variance below 1, or None for all.
        max_components: The most that a share may take.
        method: "sketch", "exact", or "auto" for the cheaper of the two.
        center: Whether to take the mean off.
        whiten: Whether `transform` gives each code unit variance.
        half_life: For `partial_fit`, the rows after which a row counts half.

    `fit` measures the rows along its result, so its variances are those of its components, to about
    0.1% at worst. After `partial_fit` with a sketch they are unbiased estimates.

    A `sample_weight` of 3 counts a row three times, and one of 0 removes it, whatever it holds.
    """

    def __init__(
        self,
        n_components: float | None = None,
        *,
        max_components: int = 256,
        method: str = "auto",
        center: bool = True,
        whiten: bool = False,
        half_life: float | None = None,
    ) -> None:
        self.n_components = n_components
        self.max_components = max_components
        self.method = method
        self.center = center
        self.whiten = whiten
        self.half_life = half_life

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Start afresh from these rows. If they are refused, an earlier fit stays."""
        rows, weights = _weighted_rows(X, sample_weight, least=1)
        refuse_weightless(weights)
        count = len(rows) if weights is None else int(weights.count_nonzero())
        tally = None if weights is None else Tally.of(count, weights)
        everything = min(max(count, int(tally.total) if tally else 0), rows.shape[1])
        if self.half_life is None:
            settings = self._settings(rows, everything, count)
            fitted = _Fitted(*fit(rows, settings, weights), blank(X), tally)
        else:
            fitted = self._extended(None, X, Batch(rows, weights=weights), everything)
        match_features(self, X, rows, reset=True)
        self._fitted = fitted
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take in a batch of any size. If it is refused, nothing changes."""
        rows, weights = _weighted_rows(X, sample_weight, least=0)
        if before := vars(self).get("_fitted"):
            match_features(self, X, rows, reset=False)
        fitted = self._extended(before, X, Batch(rows, weights=weights), rows.shape[1])
        if not before:
            match_features(self, X, rows, reset=True)
        if len(rows) if weights is None else weights.any():
            self._fitted = fitted
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Codes for every row. A row of weight zero that is not finite gets codes that are not."""
        subspace = self.fit(X, y, sample_weight).subspace_
        return like(X, subspace.transform(rows_of(X), whiten=self.whiten))

    def transform(self, X: Any) -> Any:
        subspace, rows = self.subspace_, rows_of(X, least=0)
        match_features(self, X, rows, reset=False)
        codes = subspace.transform(rows, whiten=self.whiten)
        refuse_non_finite(rows, codes)
        return like(X, codes)

    def inverse_transform(self, X: Any) -> Any:
        return like(X, self.subspace_.inverse_transform(rows_of(X, least=0), whiten=self.whiten))

    def result(self) -> Result:
        """What `eigenstream fit` would have written. Save it with `.save(path)`."""
        return Result({ROWS_STREAM: self.subspace_})

    def _extended(self, before: _Fitted | None, X: Any, batch: Batch, everything: int) -> _Fitted:
        method = before.method if before else SummaryRule(self._settings(batch.rows, everything))
        accumulator = copy.copy(before.accumulator) if before else method.accumulator()
        accumulator.add(batch)
        tally = None
        if batch.weights is not None or (before and before.tally):
            tally = Tally.of(len(batch.rows), batch.weights) + (
                before.weighed if before else Tally()
            )
        return _Fitted(method, accumulator, None, blank(X), tally)

    def _settings(
        self, rows: Tensor, everything: int, count: int | None = None
    ) -> SubspaceSettings:
        wanted = self.n_components
        if wanted is None or isinstance(wanted, Integral):
            rank, share = everything if wanted is None else int(wanted), None
        elif isinstance(wanted, Real):
            rank, share = self.max_components, float(wanted)
        else:
            raise InputError(f"n_components must be a number or None, not {wanted!r}")
        options = SubspaceOptions(rank, share, self.method, self.center, half_life=self.half_life)
        return options.resolve(rows.shape[1], working_type(rows.dtype), count)

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def subspace_(self) -> Subspace:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This PCA is not fitted yet: call fit or partial_fit with rows.")
        return self._fitted.subspace

    def _attribute(self, values: Tensor) -> Any:
        return like(self._fitted.kind, values)

    @property
    def components_(self) -> Any:
        return self._attribute(self.subspace_.components)

    @property
    def mean_(self) -> Any:
        return self._attribute(self.subspace_.mean)

    @property
    def explained_variance_(self) -> Any:
        return self._attribute(self.subspace_.explained_variance)

    @property
    def explained_variance_ratio_(self) -> Any:
        return self._attribute(self.subspace_.explained_variance_ratio)

    @property
    def singular_values_(self) -> Any:
        variances, tally = self.subspace_.explained_variance, self._fitted.weighed
        freedom = tally.total - self._fitted.method.settings.center * tally.total / tally.size
        return self._attribute((variances * freedom).sqrt())

    @property
    def noise_variance_(self) -> float:
        found = self.subspace_
        left = min(max(found.count, int(self.n_samples_)), found.width) - self.n_components_
        residual = max(found.total_variance - float(found.explained_variance.sum()), 0.0)
        return residual / left if left > 0 else 0.0

    @property
    def n_components_(self) -> int:
        return len(self.subspace_.components)

    _n_features_out = n_components_

    @property
    def rank_(self) -> int:
        """How many of the components carry variance."""
        return self.subspace_.rank

    @property
    def n_samples_(self) -> float:
        """The number of rows, as an integer, or the sum of their weights."""
        return self._fitted.tally.total if self._fitted.tally else self._fitted.accumulator.count

    n_samples_seen_ = n_samples_
