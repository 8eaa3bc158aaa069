"""`MemoryClassifier`: a head for classes or flags, as a scikit-learn estimator."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from eigenstream.arrays import (
    like,
    on_host,
    rows_of,
)
from eigenstream.core.accumulator import Batch
from eigenstream.core.checks import positive
from eigenstream.core.errors import InputError
from eigenstream.core.heads.settings import class_weight_of
from eigenstream.core.heads.targets import (
    IGNORED_LABEL,
    Classes,
    classes_of,
    refuse_one_class,
    united,
)
from eigenstream.core.merging import Part
from eigenstream.core.subspace.result import Subspace
from eigenstream.estimators.base import MemoryEstimator, batch_weights, flat_targets, ignored_rows
from eigenstream.store.arrays import tensor_of


class MemoryClassifier(ClassifierMixin, MemoryEstimator):  # type: ignore[misc]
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

    _closed = False  # whether `partial_fit` has been told all the classes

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
            above += ", or far more after few passes"
            warnings.warn(f"The fit has not converged: {above}.", ConvergenceWarning, stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Take in a batch. A new class may appear at any time, unless `classes` has been given.

        From then on other labels are refused, until a later `classes` lists them.
        """
        return self._take(X, y, classes, sample_weight, afresh=False)

    def _take(self, X: Any, y: Any, classes: Any, sample_weight: Any, *, afresh: bool) -> Self:
        rows, given = rows_of(X), y
        y, weights = flat_targets(y, rows), batch_weights(sample_weight, rows, afresh=afresh)
        y = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
        multilabel = y.ndim == 2 and y.shape[1] > 1
        if multilabel and y.dtype.kind not in "biuf":
            raise InputError("several labels a row must be given as a matrix of 0s and 1s")
        if multilabel and len(y) == rows.shape[:-1].numel() and (ignored := ignored_rows(y)).any():
            weights = torch.from_numpy(~ignored).double() * (1 if weights is None else weights)
        closed = not afresh and (self._closed or classes is not None)
        targets = tensor_of(y).float() if multilabel else _classes(y, weights, afresh)
        if closed and isinstance(targets, Classes):
            targets = self._among_declared(targets, classes)
        more = {"loss": self.loss, "passes": self.passes, "multilabel": multilabel}
        batch = Batch(rows.flatten(0, -2), targets, weights=weights)
        self._learn(
            X, given, batch, afresh=afresh, class_weight=class_weight_of(self.class_weight), **more
        )
        self._closed = closed
        self._list_classes()
        return self

    def _among_declared(self, found: Classes, classes: Any) -> Classes:
        declared = self._worker.memory.labels if self._closed else ()
        if classes is not None:
            declared = united(declared, classes_of(np.asarray(on_host(classes))).labels)
        if strangers := sorted(set(found.labels) - set(declared)):
            raise InputError(
                f"y has the label {strangers[0]!r}, which is not among the classes given"
            )
        return Classes(declared, found.among(declared))

    def _list_classes(self) -> None:
        flags = self._worker.settings.outputs
        self.classes_ = np.arange(flags) if flags else np.asarray(self._worker.memory.labels)

    def _hold(self, total: Part, sources: Sequence[Self]) -> None:
        super()._hold(total, sources)
        self._closed = all(source._closed for source in sources)
        self._list_classes()

    score = MemoryEstimator.score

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


def _classes(y: Any, weights: Tensor | None, whole: bool) -> Classes:
    labels = column_or_1d(y, warn=True)
    if labels.dtype.kind not in "iubU":  # floats or objects, which may be no labels at all
        labels = check_array(labels, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(labels)
    found = classes_of(labels, weights)
    if whole and not found.labels:
        raise InputError(f"every label is {IGNORED_LABEL}, so no row has a class")
    refuse_one_class(found.labels if whole else ())
    return found
