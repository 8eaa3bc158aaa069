"""Precision: which type to work in, which settings to shut out, and which rows are finite."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eigenstream.core.errors import NonFiniteRowError


@contextmanager
def isolated() -> Iterator[None]:
    """Shut out this thread's autograd, inference mode and autocast.

    TF32 is the whole process's setting, so it stays, and `products.matmul` works around it.
    """
    with ExitStack() as stack:  # every hook passes here, so it enters only what it must
        if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def working_type(dtype: torch.dtype) -> torch.dtype:
    """The narrower of float32 and float64 that holds values of this type."""
    wide = dtype.itemsize > (4 if dtype.is_floating_point else 2)
    return torch.float64 if wide else torch.float32


def widest(tensors: Iterable[Tensor]) -> torch.dtype:
    """The `working_type` that holds all these."""
    return working_type(max((each.dtype for each in tensors), key=lambda dtype: dtype.itemsize))


def wider(dtype: torch.dtype) -> torch.dtype:
    """A type for the Gram matrix of such values, which squares their condition number."""
    return torch.float32 if dtype == torch.bfloat16 else torch.float64


def fits_float32(variance: Any) -> bool:
    """Whether float32, which spans 1e±38, holds the square of a variance, or each in an array."""
    return bool(np.all((variance > 1e-18) & (variance < 1e18)))


def all_finite(values: Tensor) -> bool:
    """A sum is far quicker than a test of each value, and finite only if they all are."""
    if not values.is_floating_point():
        return True
    return math.isfinite(values.sum()) or bool(values.isfinite().all())


def finite_rows(rows: Tensor) -> Tensor:
    """A mask of the rows that hold neither NaN nor infinity."""
    return rows.isfinite().all(-1)


def refuse_non_finite(rows: Tensor, image: Tensor | None = None) -> None:
    """Name the first row that is not finite. A linear `image` of the rows is quicker to check."""
    if not all_finite(rows if image is None else image) and not (finite := finite_rows(rows)).all():
        raise NonFiniteRowError(int(finite.flatten().byte().argmin()))
