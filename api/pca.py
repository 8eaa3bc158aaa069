"""`eigenstream.PCA`: the same core, in process, as a scikit-learn estimator."""

from numbers import Integral
from typing import Any, Self

import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from torch import Tensor

from eigenstream.arrays import blank, like, match_features, pieces_of, rows_of, weights_of
from eigenstream.core.checks import one_of
from eigenstream.core.devices import CPU
from eigenstream.core.errors import InputError
from eigenstream.core.linalg.precision import refuse_non_finite, working_type
from eigenstream.core.subspace.fitted import Fitted, Request, Rows
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.sparse import SparseRows
from eigenstream.core.weights import refuse_weightless
from eigenstream.store.provenance import Provenance
from eigenstream.store.results import ROWS_STREAM, Result

_EXACT_SOLVERS = ("full", "covariance_eigh", "arpack")


def _flat(rows: Rows) -> Rows:
    return rows.flatten(0, -2) if isinstance(rows, Tensor) else rows


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Principal components of arrays, tensors or sparse matrices. Leading axes are flattened.

    Args:
        n_components: How many to keep, a share of the variance below 1, "mle", or None for all.
        max_components: The most that a share may take. Without it the share is reached.
        method: "sketch", "exact", or "auto" for the cheaper of the two.
        center: Whether to take the mean off.
        whiten: Whether `transform` gives each code unit variance.
        half_life: For `partial_fit`, the rows after which a row counts half.
        random_state: Seeds a sketch. None is a fixed seed.
        svd_solver: scikit-learn's. Those that are exact there ask for an exact method here.
        copy: scikit-learn's. The input is never overwritten, even where that is allowed.

    `fit` measures the rows along its result, so its variances are those of its components, to about
    0.1% at worst. After `partial_fit` with a sketch they are unbiased estimates.

    A `sample_weight` of 3 counts a row three times, and one of 0 removes it, whatever it holds.
    """

    _fitted: Fitted
    _provenance: Provenance

    def __init__(
        self,
        n_components: float | str | None = None,
        *,
        max_components: int | None = None,
        method: str = "auto",
        center: bool = True,
        whiten: bool = False,
        half_life: float | None = None,
        random_state: Any = None,
        svd_solver: str = "auto",
        copy: bool = True,
    ) -> None:
        self.n_components = n_components
        self.max_components = max_components
        self.method = method
        self.center = center
        self.whiten = whiten
        self.half_life = half_life
        self.random_state = random_state
        self.svd_solver = svd_solver
        self.copy = copy

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Start afresh from these rows. If they are refused, an earlier fit stays."""
        self._fit(X, sample_weight)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take in a batch of any size. If it is refused, nothing changes."""
        weights = weights_of(sample_weight, given := pieces_of(X, least=0))
        rows = _flat(given)
        if before := vars(self).get("_fitted"):
            match_features(self, X, rows, reset=False)
        start = before or self._request(rows).begin(rows, rows.shape[-1])
        fitted = start.extended(rows, weights, blank(X))
        if not before:
            match_features(self, X, rows, reset=True)
        if len(rows) if weights is None else weights.any():
            self._provenance = (self._provenance if before else Provenance()).after(rows, weights)
            self._fitted = fitted
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Codes for every row. A row of weight zero that is not finite gets codes that are not."""
        return like(X, self._codes(self._fit(X, sample_weight), strict=False))

    def transform(self, X: Any) -> Any:
        return like(X, self._codes(self._matching(X, least=0), strict=True))

    def inverse_transform(self, X: Any) -> Any:
        return like(X, self.subspace_.inverse_transform(rows_of(X, least=0), whiten=self.whiten))

    def score_samples(self, X: Any) -> Any:
        """Each row's log-likelihood under probabilistic PCA."""
        rows = self._matching(X, least=1)
        return like(X, self._log_densities(rows).to(working_type(rows.dtype)))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The rows' mean log-likelihood."""
        weights = weights_of(sample_weight, rows := self._matching(X, least=1))
        refuse_weightless(weights)
        each = self._log_densities(rows).flatten().cpu()
        if weights is None:
            return float(each.mean())
        return float(each.where(weights > 0, 0) @ (weights / weights.sum()))

    def get_covariance(self) -> Any:
        """The d×d covariance of that model: the components', and `noise_variance_` elsewhere."""
        return self._attribute(self._state.gaussian.covariance(self._device))

    def get_precision(self) -> Any:
        """The inverse of `get_covariance()`, or its pseudo-inverse if it is singular."""
        return self._attribute(self._state.gaussian.precision(self._device))

    def result(self) -> Result:
        """What `eigenstream fit` would have written. Save it with `.save(path)`."""
        return Result({ROWS_STREAM: self.subspace_}, columns=getattr(self, "feature_names_in_", ()))

    def _fit(self, X: Any, sample_weight: Any) -> Rows:
        """Returns the rows as they were given, with their leading axes."""
        weights = weights_of(sample_weight, given := pieces_of(X))
        fitted = self._request(rows := _flat(given)).fit(rows, weights, blank(X))
        fitted.subspace  # noqa: B018  (what cannot be solved is refused here, and not later)
        match_features(self, X, rows, reset=True)
        self._fitted, self._provenance = fitted, Provenance().after(rows, weights)
        return given

    def _request(self, rows: Rows) -> Request:
        method, solver, seed = self.method, self.svd_solver, self.random_state or 0
        one_of("svd_solver", solver, "auto", "randomized", *_EXACT_SOLVERS)
        if solver in _EXACT_SOLVERS and method == "sketch":
            raise InputError(f"svd_solver={solver!r} is exact, and method='sketch' is not")
        lanczos = solver == "arpack" and isinstance(rows, SparseRows)  # which "auto" uses for them
        if solver in _EXACT_SOLVERS and method == "auto" and not lanczos:
            method = "exact"
        seed = seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
        wanted = self.n_components, self.max_components
        return Request(*wanted, method, self.center, self.half_life, int(seed))

    def _matching(self, X: Any, least: int) -> Rows:
        _, rows = self._state, pieces_of(X, least=least)
        match_features(self, X, rows, reset=False)
        return rows

    def _codes(self, rows: Rows, *, strict: bool) -> Tensor:
        if not isinstance(rows, Tensor):
            return rows.codes(self.subspace_, whiten=self.whiten, strict=strict)
        codes = self.subspace_.transform(rows, whiten=self.whiten)
        if strict:
            refuse_non_finite(rows, codes)
        return codes

    def _log_densities(self, rows: Rows) -> Tensor:
        model = self._state.gaussian
        if isinstance(rows, Tensor):
            refuse_non_finite(rows)
            parts = iter([model.subspace.split(rows.flatten(0, -2))])
        else:
            parts = rows.split(model.subspace)
        return torch.cat([model.log_density(*part) for part in parts]).view(rows.shape[:-1])

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags

    @property
    def _state(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This PCA is not fitted yet: call fit or partial_fit with rows.")
        return self._fitted

    @property
    def _device(self) -> torch.device:
        return CPU if (kind := self._state.kind) is None else kind.device

    @property
    def subspace_(self) -> Subspace:
        return self._state.subspace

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
        return self._state.gaussian.noise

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
        return self._state.tally.total if self._state.tally else self._state.accumulator.count

    n_samples_seen_ = n_samples_
