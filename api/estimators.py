"""`MemoryClassifier` and `MemoryRegressor`: heads in process, as scikit-learn estimators."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from eigenstream.arrays import (
    blank,
    for_each_row,
    like,
    match_features,
    on_host,
    rows_of,
    weights_of,
)
from eigenstream.core.accumulator import Batch
from eigenstream.core.checks import positive
from eigenstream.core.errors import InputError
from eigenstream.core.heads.batches import check_batch
from eigenstream.core.heads.class_weights import resolved
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings, class_weight_of
from eigenstream.core.heads.targets import IGNORED_LABEL, Classes, refuse_one_class, united
from eigenstream.core.linalg.precision import refuse_non_finite
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.weights import refuse_weightless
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

    def _learn(self, X: Any, batch: Batch, *, afresh: bool, **more: Any) -> None:
        """If the batch is refused, the estimator stays as it was."""
        first, passes = afresh or not self.__sklearn_is_fitted__(), more.pop("passes", None)
        if not first:
            match_features(self, X, batch.rows, reset=False)
        rows = batch.rows
        batch = replace(batch, rows=self.subspace.transform(rows) if self.subspace else rows)
        settings = self._settings(batch, more)
        if afresh:
            check_batch(replace(batch, finite=True), settings)
            settings = resolved(settings, batch.targets, batch.weights)
        worker = HeadWorker(LocalCoordinator(), ROWS_STREAM, settings) if first else self._worker
        if settings.source != worker.settings.source:
            raise InputError(
                "the memory holds features from another subspace; set half_life to track"
            )
        if settings.class_weight != worker.settings.class_weight:
            raise InputError(
                "the rows so far have other class weights; balance a stream by partial_fit alone"
            )
        if (settings.outputs, settings.multilabel) == (
            worker.settings.outputs,
            worker.settings.multilabel,
        ):
            worker = worker.with_settings(settings)
        if afresh:
            worker.fit(batch, passes)
        else:
            worker.observe(batch)
        if first:
            match_features(self, X, rows, reset=True)
        self._worker: HeadWorker = worker
        self._kind, self._subspace = blank(X), self.subspace

    def _settings(self, batch: Batch, more: dict[str, Any]) -> HeadSettings:
        outputs = batch.targets.shape[1] if isinstance(batch.targets, Tensor) else 0
        source = self.subspace.fingerprint if self.subspace and not self.half_life else ""
        more = more | {"ridge": self.ridge, "memory": self.memory, "half_life": self.half_life}
        width, intercept = batch.rows.shape[1], self.fit_intercept
        return HeadSettings(width, outputs, intercept=intercept, source=source, **more)

    def _scores(self, X: Any) -> Tensor:
        head, rows = self.head_, rows_of(X, least=0)
        match_features(self, X, rows, reset=False)
        refuse_non_finite(rows, scores := head.scores(rows))
        return scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, or R². Rows, targets and weights may be tensors on any device."""
        rows = rows_of(X)
        true, weights = _flat(y, rows), on_host(weights_of(sample_weight, rows))
        true = np.asarray(true.toarray() if hasattr(true, "toarray") else true)
        counts = (
            np.ones(len(true), bool)
            if weights is None or len(weights) != len(true)
            else weights > 0
        )
        counts &= ~_ignored(true) if is_classifier(self) else True
        if len(kept := np.flatnonzero(counts)) < len(true) == rows.shape[:-1].numel():
            X = X.iloc[kept] if hasattr(X, "iloc") else rows.flatten(0, -2)[kept]
            return self.score(X, true[kept], None if weights is None else weights[kept])
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(true, _flat(self.predict(X), rows), sample_weight=weights))

    def result(self) -> Result:
        """What `eigenstream fit-head` would have written. Save it with `.save(path)`."""
        return Result({ROWS_STREAM: self.head_.to_cpu()})

    def __sklearn_is_fitted__(self) -> bool:
        return "_worker" in vars(self)

    @property
    def head_(self) -> Head:
        if not (head := self.__sklearn_is_fitted__() and self._worker.answer()):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")
        return replace(head, subspace=self._subspace)

    @property
    def coef_(self) -> Any:
        return like(self._kind, self._per_output(self.head_.weight))

    @property
    def intercept_(self) -> Any:
        return like(self._kind, self._per_output(self.head_.bias))

    @property
    def ridge_(self) -> Any:
        """One number or, where several targets have each chosen their own, an array."""
        return np.array(ridge) if isinstance(ridge := self.head_.ridge, tuple) else ridge

    @property
    def validation_score_(self) -> float | None:
        return self.head_.validation_score

    @property
    def excited_rank_(self) -> int:
        return self.head_.excited_rank

    def _per_output(self, values: Tensor) -> Tensor:
        return values


def _flat(y: Any, rows: Tensor) -> Any:
    if y is None:
        raise InputError("this estimator requires y to be passed, but the target y is None")
    return for_each_row(y, rows, "targets")


def _ignored(labels: Any) -> Any:
    """The rows whose label is −100, or whose flags all are."""
    return (labels.reshape(len(labels), -1) == IGNORED_LABEL).all(1)


def _weights(sample_weight: Any, rows: Tensor, *, afresh: bool) -> Tensor | None:
    weights = weights_of(sample_weight, rows)
    refuse_weightless(weights if afresh else None)
    return weights


class MemoryClassifier(ClassifierMixin, _MemoryEstimator):  # type: ignore[misc]
    """A linear classifier whose answer does not depend on the order of the classes.

    Args:
        loss: "squared" is ridge regression on one-hot targets. "cross-entropy" refines that.
        ridge: The penalty on the weights. None chooses it by cross-validation.
        memory: "condensed" sums up every sample. "selected" keeps d samples and fits them exactly.
        fit_intercept: Whether there is an intercept, which is never penalised.
        half_life: The rows after which a row counts half, for features that drift.
        subspace: Learn on this subspace's codes of the rows, as wide features need.
        passes: The most that `fit` may take under cross-entropy. None lets it converge.
        class_weight: A weight by label, or "balanced".

    Labels of −100 are skipped. A matrix of 0s and 1s gives each row any number of labels.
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
        class_weight: Any = None,
    ) -> None:
        self.loss = loss
        self.ridge = ridge
        self.memory = memory
        self.fit_intercept = fit_intercept
        self.half_life = half_life
        self.subspace = subspace
        self.passes = passes
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        positive(passes=self.passes)
        self._take(X, y, None, sample_weight, afresh=True)
        if self.loss == "cross-entropy" and not (head := self.head_).converged:
            above = f"its loss is about {head.shortfall:.2g} of itself above the least"
            warnings.warn(f"The fit has not converged: {above}.", ConvergenceWarning, stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Take in a batch. A new class may appear at any time, so `classes` is optional."""
        return self._take(X, y, classes, sample_weight, afresh=False)

    def _take(self, X: Any, y: Any, classes: Any, sample_weight: Any, *, afresh: bool) -> Self:
        rows = rows_of(X)
        y, weights = _flat(y, rows), _weights(sample_weight, rows, afresh=afresh)
        y = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
        multilabel = y.ndim == 2 and y.shape[1] > 1
        if multilabel and y.dtype.kind not in "biuf":
            raise InputError("several labels a row must be given as a matrix of 0s and 1s")
        if multilabel and len(y) == rows.shape[:-1].numel() and (ignored := _ignored(y)).any():
            weights = torch.from_numpy(~ignored).double() * (1 if weights is None else weights)
        targets = tensor_of(y).float() if multilabel else _classes(y, classes, weights, afresh)
        more = {"loss": self.loss, "passes": self.passes, "multilabel": multilabel}
        batch = Batch(rows.flatten(0, -2), targets, weights=weights)
        self._learn(
            X, batch, afresh=afresh, class_weight=class_weight_of(self.class_weight), **more
        )
        self.classes_ = (
            np.arange(y.shape[1]) if multilabel else np.asarray(self._worker.memory.labels)
        )
        return self

    score = _MemoryEstimator.score

    def decision_function(self, X: Any) -> Any:
        scores = self._scores(X)
        return like(X, scores[..., 1] - scores[..., 0] if self._binary else scores)

    def predict(self, X: Any) -> Any:
        scores = self._scores(X)
        if self._worker.settings.multilabel:
            return like(X, (scores > 0).long())
        best = scores.argmax(-1)
        if isinstance(X, Tensor) and self.classes_.dtype.kind != "U":
            return torch.as_tensor(self.classes_, device=best.device)[best]
        return self.classes_[best.numpy(force=True)]

    @available_if(lambda self: self.loss == "cross-entropy")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        scores = self._scores(X)
        return like(X, self.head_.probabilities(scores))

    @property
    def _binary(self) -> bool:
        return len(self.classes_) == 2 and not self._worker.settings.multilabel

    def _per_output(self, values: Tensor) -> Tensor:
        return values[1:] - values[:1] if self._binary else values  # as scikit-learn has it

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _classes(y: Any, declared: Any, weights: Tensor | None, whole: bool) -> Classes:
    labels = column_or_1d(y, warn=True)
    if labels.dtype.kind not in "iubU":  # floats or objects, which may be no labels at all
        labels = check_array(labels, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(labels)
    found = classes_of(labels, weights)
    if whole and not found.labels:
        raise InputError(f"every label is {IGNORED_LABEL}, so no row has a class")
    refuse_one_class(found.labels if whole else ())
    if declared is None:
        return found
    every = united(found.labels, classes_of(np.asarray(on_host(declared))).labels)
    return Classes(every, found.among(every))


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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._take(X, y, sample_weight, afresh=True)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._take(X, y, sample_weight, afresh=False)

    def _take(self, X: Any, y: Any, sample_weight: Any, *, afresh: bool) -> Self:
        rows = rows_of(X)
        floats = [np.float64, np.float32]
        values = check_array(_flat(y, rows), ensure_2d=False, ensure_all_finite=False, dtype=floats)
        targets = tensor_of(values if values.ndim == 2 else values[:, None])
        weights = _weights(sample_weight, rows, afresh=afresh)
        self._learn(X, Batch(rows.flatten(0, -2), targets, weights=weights), afresh=afresh)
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
