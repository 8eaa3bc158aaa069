"""`MemoryClassifier` and `MemoryRegressor`: heads in process, as scikit-learn estimators."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from eigenstream.arrays import blank, like, match_features, rows_of
from eigenstream.core.accumulator import Batch
from eigenstream.core.errors import InputError
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Classes, Targets
from eigenstream.core.linalg.precision import refuse_non_finite
from eigenstream.core.subspace.result import Subspace
from eigenstream.head_worker import HeadWorker
from eigenstream.runtime.local import LocalCoordinator
from eigenstream.store.arrays import tensor_of
from eigenstream.store.results import ROWS_STREAM, Result
from eigenstream.store.targets import classes_of


class _MemoryEstimator(BaseEstimator):  # type: ignore[misc]
    """What the classifier and the regressor share: a head's stream, in this process."""

    ridge: float | None
    memory: str
    fit_intercept: bool
    half_life: float | None
    subspace: Subspace | None

    def _learn(self, X: Any, rows: Tensor, targets: Targets, *, afresh: bool, **more: Any) -> None:
        """If the batch is refused, the estimator stays as it was."""
        first, passes = afresh or not self.__sklearn_is_fitted__(), more.pop("passes", None)
        if not first:
            match_features(self, X, rows, reset=False)
        features = self.subspace.transform(rows) if self.subspace else rows
        source = self.subspace.fingerprint if self.subspace and not self.half_life else ""
        if first:
            outputs = targets.shape[1] if isinstance(targets, Tensor) else 0
            more |= {"ridge": self.ridge, "memory": self.memory, "half_life": self.half_life}
            more |= {"intercept": self.fit_intercept, "source": source}
            settings = HeadSettings(features.shape[1], outputs, **more)
            worker = HeadWorker(LocalCoordinator(), ROWS_STREAM, settings)
        elif source != (worker := self._worker).settings.source:
            raise InputError(
                "the memory holds features from another subspace; set half_life to track"
            )
        if afresh:
            worker.fit(features, targets, passes)
        else:
            worker.observe(Batch(features, targets))
        if first:
            match_features(self, X, rows, reset=True)
        self._worker: HeadWorker = worker
        self._kind, self._subspace = blank(X), self.subspace

    def _scores(self, X: Any) -> Tensor:
        head, rows = self.head_, rows_of(X, least=0)
        match_features(self, X, rows, reset=False)
        refuse_non_finite(rows, scores := head.scores(rows))
        return scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, or R². Rows, targets and weights may be tensors on any device."""
        rows = rows_of(X)
        given = self.predict(X), y, sample_weight
        found, true, weights = (None if part is None else _flat(part, rows) for part in given)
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(true, found, sample_weight=weights))

    def result(self) -> Result:
        """What `eigenstream fit-head` would have written. Save it with `.save(path)`."""
        return Result({ROWS_STREAM: self.head_.to_cpu()})

    def __sklearn_is_fitted__(self) -> bool:
        return "_worker" in vars(self)

    @property
    def head_(self) -> Head:
        if not (live := self.__sklearn_is_fitted__() and self._worker.live(fresh=True)):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")
        return replace(live.head, subspace=self._subspace)

    @property
    def coef_(self) -> Any:
        return like(self._kind, self._per_output(self.head_.weight))

    @property
    def intercept_(self) -> Any:
        return like(self._kind, self._per_output(self.head_.bias))

    @property
    def ridge_(self) -> Any:
        return self.head_.ridge

    @property
    def excited_rank_(self) -> int:
        return self.head_.excited_rank

    def _per_output(self, values: Tensor) -> Tensor:
        return values


def _on_host(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _flat(y: Any, rows: Tensor) -> Any:
    """Targets lose the same leading axes as their rows."""
    if y is None:
        raise InputError("this estimator requires y to be passed, but the target y is None")
    if (axes := rows.ndim - 1) == 1:
        return _on_host(y)
    y, leading = np.asarray(_on_host(y)), rows.shape[:-1]
    if y.shape[:axes] != leading and y.shape[:1] != (leading.numel(),):
        raise InputError(f"targets of shape {y.shape} do not fit rows of {tuple(rows.shape)}")
    return y.reshape(-1, *y.shape[axes:]) if y.shape[:axes] == leading else y


class MemoryClassifier(ClassifierMixin, _MemoryEstimator):  # type: ignore[misc]
    """A linear classifier whose answer does not depend on the order of the classes.

    Args:
        loss: "squared" is ridge regression on one-hot targets. "cross-entropy" refines that.
        ridge: The penalty on the weights. None chooses it by generalised cross-validation.
        memory: "condensed" sums up every sample. "selected" keeps d samples and fits them exactly.
        fit_intercept: Whether there is an intercept, which is never penalised.
        half_life: The rows after which a row counts half, for features that drift.
        subspace: Learn on this subspace's codes of the rows, as wide features need.
        passes: For `fit` with cross-entropy. None takes enough for the number of rows.
    """

    def __init__(
        self,
        loss: str = "squared",
        *,
        ridge: float | None = None,
        memory: str = "condensed",
        fit_intercept: bool = True,
        half_life: float | None = None,
        subspace: Subspace | None = None,
        passes: int | None = None,
    ) -> None:
        self.loss = loss
        self.ridge = ridge
        self.memory = memory
        self.fit_intercept = fit_intercept
        self.half_life = half_life
        self.subspace = subspace
        self.passes = passes

    def fit(self, X: Any, y: Any) -> Self:
        return self._take(X, y, None, afresh=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Take in a batch. A new class may appear at any time, so `classes` is optional."""
        return self._take(X, y, classes, afresh=False)

    def _take(self, X: Any, y: Any, classes: Any, *, afresh: bool) -> Self:
        rows = rows_of(X)
        labels = column_or_1d(_flat(y, rows), warn=True)
        if labels.dtype.kind not in "iubU":  # floats or objects, which may be no labels at all
            labels = check_array(labels, ensure_2d=False, dtype=None, input_name="y")
            check_classification_targets(labels)
        targets = classes_of(labels)
        if classes is not None:
            every = tuple(sorted({*targets.labels, *np.asarray(_on_host(classes)).tolist()}))
            targets = Classes(every, targets.among(every))
        more = {"loss": self.loss, "passes": self.passes}
        self._learn(X, rows.flatten(0, -2), targets, afresh=afresh, **more)
        self.classes_ = np.asarray(self._worker.memory.labels)
        return self

    score = _MemoryEstimator.score

    def decision_function(self, X: Any) -> Any:
        scores = self._scores(X)
        return like(X, scores[..., 1] - scores[..., 0] if scores.shape[-1] == 2 else scores)

    def predict(self, X: Any) -> Any:
        best = self._scores(X).argmax(-1)
        if isinstance(X, Tensor) and self.classes_.dtype.kind != "U":
            return torch.as_tensor(self.classes_, device=best.device)[best]
        return self.classes_[best.numpy(force=True)]

    @available_if(lambda self: self.loss == "cross-entropy")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        return like(X, self._scores(X).softmax(-1))

    def _per_output(self, values: Tensor) -> Tensor:
        return values[1:] - values[:1] if len(values) == 2 else values  # as scikit-learn has it


class MemoryRegressor(RegressorMixin, _MemoryEstimator):  # type: ignore[misc]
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

    def fit(self, X: Any, y: Any) -> Self:
        return self._take(X, y, afresh=True)

    def partial_fit(self, X: Any, y: Any) -> Self:
        return self._take(X, y, afresh=False)

    def _take(self, X: Any, y: Any, *, afresh: bool) -> Self:
        rows = rows_of(X)
        floats = [np.float64, np.float32]
        values = check_array(_flat(y, rows), ensure_2d=False, ensure_all_finite=False, dtype=floats)
        targets = tensor_of(values if values.ndim == 2 else values[:, None])
        self._learn(X, rows.flatten(0, -2), targets, afresh=afresh)
        self._one_axis = values.ndim == 1
        return self

    score = _MemoryEstimator.score

    def predict(self, X: Any) -> Any:
        scores = self._scores(X)
        return like(X, scores[..., 0] if self._one_axis else scores)

    def _per_output(self, values: Tensor) -> Tensor:
        return values[0] if self._one_axis else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
