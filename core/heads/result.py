"""A linear head, finished or live."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import Label
from eigenstream.core.linalg.blocks import centred_codes
from eigenstream.core.linalg.precision import isolated, working_type
from eigenstream.core.subspace.result import Subspace

CONVERGED = 1e-6  # the shortfall below which probabilities are within about 0.01 of their limit
NO_SCALE = "this head has no record of its scores' scale, which a merge of summaries cannot find"


@dataclass(frozen=True, eq=False)
class Head:
    """outputs = features·weightᵀ + bias. A classifier has one output for each of its `labels`."""

    weight: Tensor  # outputs×d, float64
    bias: Tensor
    mean: Tensor  # of the features
    labels: tuple[Label, ...] = ()
    count: int = 0
    excited_rank: int = 0
    smallest_singular_value: float = 0.0  # the features' spread in the weakest excited direction
    # On ‖weight‖², against the summed squared error or twice the cross-entropy. Regression targets
    # that each chose their own have one each.
    ridge: float | tuple[float, ...] = 0.0
    loss: float = 0.0  # on the rows so far: the mean squared error, or the recent cross-entropy
    subspace: Subspace | None = None  # if set, the features are its codes of the rows
    standardised: bool = False  # whether the ridge is on the weights of unit-variance features
    multilabel: bool = False  # each output says by its sign whether its label applies
    # Accuracy or R², on rows that did not train the head that was scored.
    validation_score: float | None = None
    majority_share: float | None = None  # the accuracy of always giving the commonest answer
    logit_scale: float | None = None  # turns a classifier's scores into logits, if it is known
    # After a cross-entropy fit: about how far the penalised loss is above its least, as a share.
    shortfall: float | None = None

    @property
    def task(self) -> str:
        return "multi-label" if self.multilabel else "classify" if self.labels else "regress"

    @property
    def converged(self) -> bool:
        return self.shortfall is None or self.shortfall <= CONVERGED

    @property
    def width(self) -> int:
        return self.subspace.width if self.subspace else self.weight.shape[1]

    def to_cpu(self) -> Head:
        return replace(self, weight=self.weight.cpu(), bias=self.bias.cpu(), mean=self.mean.cpu())

    def affine(self) -> Tensor:
        """[weight | bias]."""
        return torch.cat([self.weight, self.bias[:, None]], 1)

    def scores(self, rows: Tensor) -> Tensor:
        """The head's outputs for rows with any leading axes, on the rows' device."""
        if rows.shape[-1] != self.width:
            raise InputError(f"the rows have width {rows.shape[-1]}, not {self.width} as fitted")
        features = self.subspace.transform(rows) if self.subspace else rows
        with isolated():
            dtype = working_type(features.dtype)
            mean = self.mean.to(rows.device, dtype)
            at_mean = self.bias + self.weight @ mean.to(self.weight)
            weight, flat = self.weight.to(mean), features.reshape(-1, len(mean))
            scores = centred_codes(flat, mean, weight)
            scores = scores.double() if self._far_from_zero else scores
            return scores.add_(at_mean.to(scores)).view(*rows.shape[:-1], len(weight))

    @cached_property
    def _far_from_zero(self) -> bool:
        """Whether float32 would round away what regression targets, such as timestamps, say."""
        if self.labels:
            return False
        explained = self.weight.norm(dim=1) * self.smallest_singular_value
        spread = explained.clamp_min((self.loss / len(self.bias)) ** 0.5)
        return bool(((self.bias + self.weight @ self.mean).abs() > 1e4 * spread).any())

    def logits(self, scores: Tensor) -> Tensor:
        """Their softmax gives the probabilities or, for a multi-label head, each one's sigmoid."""
        if self.logit_scale is None and not self.labels:
            raise InputError("this head is a regressor, so it gives no probabilities")
        if self.logit_scale is None:
            raise InputError(
                f"{NO_SCALE}, so it gives no probabilities; fit it on all the rows at once, or "
                "calibrate its scores (transform --scores) on labelled rows"
            )
        return scores * self.logit_scale

    def probabilities(self, scores: Tensor) -> Tensor:
        logits = self.logits(scores)
        return logits.sigmoid() if self.multilabel else logits.softmax(-1)

    def labels_of(self, scores: Tensor) -> NDArray[Any]:
        """One label a row or, for a multi-label head, a 0 or 1 for each label."""
        if self.multilabel:
            return (scores > 0).long().numpy(force=True)
        labels: NDArray[Any] = np.asarray(self.labels)[scores.argmax(-1).cpu().numpy()]
        return labels

    def predict(self, rows: Tensor | NDArray[Any]) -> Tensor | NDArray[Any]:
        """Labels or targets: a tensor for a tensor, and an array for an array or string labels."""
        scores = self.scores(rows if isinstance(rows, Tensor) else torch.tensor(rows))
        found = self.labels_of(scores) if self.labels else scores.cpu().numpy()
        as_tensor = isinstance(rows, Tensor) and found.dtype.kind != "U"
        return torch.as_tensor(found, device=scores.device) if as_tensor else found
