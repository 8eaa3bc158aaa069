"""What the estimators share: tensors or anything that scikit-learn takes in, and the like out."""

import math
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.pieces import PIECE_VALUES, Pieces
from eigenstream.core.subspace.sparse import SparseRows
from eigenstream.core.weights import checked_weights
from eigenstream.store.arrays import tensor_of
from eigenstream.store.sliced import SlicedRows, is_sliced


def rows_of(given: Any, *, least: int = 1) -> Tensor:
    """A tensor with the channels last. It shares the input's memory, so it must only be read."""
    if isinstance(given, Tensor):
        dense = given.layout == torch.strided and not given.is_complex()
        if not (dense and given.ndim > 1 and given.shape[-1]):
            raise InputError(
                f"expected dense real rows, not {given.dtype} of shape {tuple(given.shape)}"
            )
        if least and not given.numel():
            raise InputError("there are no rows")
        return given.detach()
    checked = check_array(given, ensure_all_finite=False, allow_nd=True, ensure_min_samples=least)
    return tensor_of(checked)


def pieces_of(given: Any, *, least: int = 1) -> Tensor | Pieces:
    """As `rows_of`, but what is sparse, or could only be copied, is left to be read in pieces."""
    if is_sliced(given) and not issparse(given):
        rows = SlicedRows(given)
        whole = math.prod(rows.shape) <= PIECE_VALUES
        return rows[:].view(rows.shape) if whole else rows
    if isinstance(given, Tensor):
        return rows_of(given, least=least)
    if issparse(given) and given.ndim != 2:
        raise InputError(f"sparse rows have two axes, not the shape {given.shape}")
    checked = check_array(
        given, "csr", ensure_all_finite=False, allow_nd=True, ensure_min_samples=least
    )
    return SparseRows(checked) if issparse(checked) else tensor_of(checked)


def on_host(values: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def for_each_row(values: Any, rows: Tensor | Pieces, name: str) -> Any:
    """Targets or weights, on the host. They lose the same leading axes as their rows."""
    if (axes := len(rows.shape) - 1) == 1:
        return on_host(values)
    values, leading = np.asarray(on_host(values)), rows.shape[:-1]
    if values.shape[:axes] != leading and values.shape[:1] != (math.prod(leading),):
        raise InputError(f"{name} of shape {values.shape} do not fit rows of {tuple(rows.shape)}")
    return values.reshape(-1, *values.shape[axes:]) if values.shape[:axes] == leading else values


def weights_of(sample_weight: Any, rows: Tensor | Pieces) -> Tensor | None:
    """A `sample_weight` argument as a `Batch` takes it. One number stands for every row."""
    if sample_weight is None:
        return None
    count = math.prod(rows.shape[:-1])
    values = np.asarray(on_host(sample_weight), np.float64).copy()
    values = for_each_row(values, rows, "weights") if values.ndim else np.full(count, values)
    return checked_weights(torch.from_numpy(values), count)


def like(given: Any, values: Tensor) -> Any:
    """A tensor on the input's device if that is a tensor, and otherwise an array."""
    return values.to(given.device) if isinstance(given, Tensor) else values.numpy(force=True)


def blank(given: Any) -> Tensor | None:
    """What `like` needs to remember of an input."""
    return given.new_empty(0) if isinstance(given, Tensor) else None


def match_features(
    estimator: BaseEstimator, given: Any, rows: Tensor | Pieces, *, reset: bool
) -> None:
    """Record, or check, the number of features and their names."""
    unnamed = isinstance(given, Tensor) or getattr(given, "ndim", len(rows.shape)) > 2
    described = np.empty((1, rows.shape[-1])) if unnamed else given
    validate_data(estimator, described, reset=reset, skip_check_array=True)
