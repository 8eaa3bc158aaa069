"""A linear head, finished or live."""

from __future__ import annotations

from dataclasses import dataclass, replace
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
    ridge: float = 0.0  # on ‖weight‖², against the summed squared error or twice the cross-entropy
    loss: float = 0.0  # on the rows so far: the mean squared error, or the recent cross-entropy
    subspace: Subspace | None = None  # if set, the features are its codes of the rows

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
            at_mean = (self.bias + self.weight @ mean.to(self.weight)).to(mean)
            weight, flat = self.weight.to(mean), features.reshape(-1, len(mean))
            scores = centred_codes(flat, mean, weight)
            return scores.add_(at_mean).view(*rows.shape[:-1], len(weight))

    def labels_of(self, scores: Tensor) -> NDArray[Any]:
        labels: NDArray[Any] = np.asarray(self.labels)[scores.argmax(-1).cpu().numpy()]
        return labels

    def predict(self, rows: Tensor | NDArray[Any]) -> Tensor | NDArray[Any]:
        """Labels or targets: a tensor for a tensor, and an array for an array or string labels."""
        scores = self.scores(rows if isinstance(rows, Tensor) else torch.tensor(rows))
        found = self.labels_of(scores) if self.labels else scores.cpu().numpy()
        as_tensor = isinstance(rows, Tensor) and found.dtype.kind != "U"
        return torch.as_tensor(found, device=scores.device) if as_tensor else found
