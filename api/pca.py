"""`eigenstream.PCA`: the same core, in process, as a scikit-learn estimator."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self

import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from torch import Tensor

from eigenstream.arrays import blank, like, match_features, rows_of
from eigenstream.core.errors import InputError
from eigenstream.core.linalg.precision import precise, refuse_non_finite, working_type
from eigenstream.core.subspace.accumulator import Condenser
from eigenstream.core.subspace.in_memory import fit, new_condenser
from eigenstream.core.subspace.result import Subspace, solve
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.store.results import ROWS_STREAM, Result


@dataclass
class _Fitted:
    settings: SubspaceSettings
    condenser: Condenser
    kind: Tensor | None  # attributes are tensors on this one's device, or else arrays
    measured: Subspace | None = None

    @cached_property
    def subspace(self) -> Subspace:
        """Solved only when first needed, so that a stream of small batches pays for it once."""
        with precise():
            found = self.measured or solve(self.condenser.summary(), self.settings)
            return found.covering(self.settings.share)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Principal components of NumPy arrays or tensors, whose leading axes are flattened.

    Args:
        n_components: How many to keep, a share of the variance below 1, or None for all.
        max_components: The most that a share may take.
        method: "sketch", "exact", or "auto" for the cheaper of the two.
        center: Whether to take the mean off.
        whiten: Whether `transform` gives each code unit variance.
        half_life: For `partial_fit`, the rows after which a row counts half.

    `fit` measures the rows along its result, so its variances are exact for those components.
    After `partial_fit` with a sketch they are lower bounds.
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

    def fit(self, X: Any, y: Any = None) -> Self:
        """Start afresh from these rows. If they are refused, an earlier fit stays."""
        rows = rows_of(X).flatten(0, -2)
        settings = self._settings(rows, min(rows.shape))
        if self.half_life is None:
            settings, subspace, condenser = fit(rows, settings)
        else:
            subspace, condenser = None, new_condenser(settings).extended(rows)
        match_features(self, X, rows, reset=True)
        self._fitted = _Fitted(settings, condenser, blank(X), subspace)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take in a batch of any size. If it is refused, nothing changes."""
        rows, before = rows_of(X, least=0).flatten(0, -2), vars(self).get("_fitted")
        if before is None:
            settings = self._settings(rows, rows.shape[1])
            condenser = new_condenser(settings).extended(rows)
            match_features(self, X, rows, reset=True)
        else:
            match_features(self, X, rows, reset=False)
            settings, condenser = before.settings, before.condenser.extended(rows)
        if len(rows):
            self._fitted = _Fitted(settings, condenser, blank(X))
        return self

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

    def _settings(self, rows: Tensor, everything: int) -> SubspaceSettings:
        wanted, width = self.n_components, rows.shape[1]
        if wanted is None or isinstance(wanted, Integral):
            rank, share = everything if wanted is None else int(wanted), None
        elif isinstance(wanted, Real):
            rank, share = min(self.max_components, width), float(wanted)
        else:
            raise InputError(f"n_components must be a number or None, not {wanted!r}")
        float64 = working_type(rows.dtype) == torch.float64
        return SubspaceSettings(
            width, rank, share, self.method, self.center, float64, half_life=self.half_life
        )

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
        variances = self.subspace_.explained_variance
        return self._attribute(
            (variances * (self.n_samples_ - self._fitted.settings.center)).sqrt()
        )

    @property
    def noise_variance_(self) -> float:
        found = self.subspace_
        left = min(found.count, found.width) - self.n_components_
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
    def n_samples_(self) -> int:
        return self._fitted.condenser.count

    n_samples_seen_ = n_samples_
