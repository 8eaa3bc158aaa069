"""What the classifier and the regressor share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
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
from eigenstream.core.errors import InputError
from eigenstream.core.heads.batches import check_batch
from eigenstream.core.heads.class_weights import resolved
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import IGNORED_LABEL
from eigenstream.core.linalg.precision import refuse_non_finite
from eigenstream.core.merging import Part, unlike_names
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.weights import refuse_weightless
from eigenstream.head_worker import HeadWorker
from eigenstream.runtime.local import LocalCoordinator
from eigenstream.store.arrays import tensor_of
from eigenstream.store.provenance import Provenance
from eigenstream.store.results import ROWS_STREAM, Result


class MemoryEstimator(BaseEstimator):  # type: ignore[misc]
    """A head's stream, in this process."""

    ridge: float | None
    memory: str
    fit_intercept: bool
    half_life: float | None
    subspace: Subspace | None
    _provenance: Provenance
    _target_names: tuple[str, ...] = ()  # of the columns of a data frame of targets

    def _learn(self, X: Any, y: Any, batch: Batch, *, afresh: bool, **more: Any) -> None:
        """If the batch is refused, the estimator stays as it was."""
        first, passes = afresh or not self.__sklearn_is_fitted__(), more.pop("passes", None)
        known, names = () if first else self._target_names, _names_of(y)
        if how := unlike_names(known, names):
            raise InputError(f"the columns of y are not those of the rows so far: {how}")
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
        self._target_names = known or (names if settings.outputs else ())
        self._provenance = (Provenance() if first else self._provenance).after(rows, batch.weights)

    def _part(self) -> Part:
        return Part(self._worker.settings, self._worker.memory.glance())

    def _hold(self, total: Part, sources: Sequence[Self]) -> None:
        """Become the fit of all the rows of these estimators, which `total` stands for."""
        self._worker = HeadWorker(LocalCoordinator(), ROWS_STREAM, total.settings)
        self._worker.stream.restore(Contribution(total.statistics))
        self._kind, self._subspace = sources[0]._kind, sources[0]._subspace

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
        true, weights = flat_targets(y, rows), on_host(weights_of(sample_weight, rows))
        true = np.asarray(true.toarray() if hasattr(true, "toarray") else true)
        counts = (
            np.ones(len(true), bool)
            if weights is None or len(weights) != len(true)
            else weights > 0
        )
        counts &= ~ignored_rows(true) if is_classifier(self) else True
        if len(kept := np.flatnonzero(counts)) < len(true) == rows.shape[:-1].numel():
            X = X.iloc[kept] if hasattr(X, "iloc") else rows.flatten(0, -2)[tensor_of(kept)]
            return self.score(X, true[kept], None if weights is None else weights[kept])
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(true, flat_targets(self.predict(X), rows), sample_weight=weights))

    def result(self) -> Result:
        """What `eigenstream fit-head` would have written. Save it with `.save(path)`."""
        result = Result({ROWS_STREAM: self.head_.to_cpu()})
        return result.named(getattr(self, "feature_names_in_", ()), self._target_names)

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


def flat_targets(y: Any, rows: Tensor) -> Any:
    if y is None:
        raise InputError("this estimator requires y to be passed, but the target y is None")
    return for_each_row(y, rows, "targets")


def _names_of(y: Any) -> tuple[str, ...]:
    """A data frame's columns' names, or a series' own, if they are text."""
    names = tuple(getattr(y, "columns", [getattr(y, "name", None)]))
    return names if all(isinstance(name, str) and name for name in names) else ()


def ignored_rows(labels: Any) -> Any:
    """The rows whose label is −100, or whose flags all are."""
    return (labels.reshape(len(labels), -1) == IGNORED_LABEL).all(1)


def batch_weights(sample_weight: Any, rows: Tensor, *, afresh: bool) -> Tensor | None:
    weights = weights_of(sample_weight, rows)
    refuse_weightless(weights if afresh else None)
    return weights
