"""Precision: what the device can do, which settings to shut out, and which rows are finite."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor

from eigenstream.core.errors import NonFiniteRowError

_MKLDNN: Any = torch.backends.mkldnn
_BACKENDS = (torch.backends.cuda.matmul, _MKLDNN.matmul, _MKLDNN.conv)


class isolated(ContextDecorator):
    """Shut out this thread's autograd, inference mode and autocast.

    Small batches pass through here, so it does nothing about what is already off.
    """

    def __enter__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        if torch.is_inference_mode_enabled():
            self._enter(torch.inference_mode(False))
        if torch.is_grad_enabled():
            self._enter(torch.no_grad())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                self._enter(torch.autocast(device, enabled=False))

    def __exit__(self, *_: object) -> None:
        while self._undo:
            self._undo.pop()()

    def _enter(self, context: AbstractContextManager[object]) -> None:
        context.__enter__()
        self._undo.append(partial(context.__exit__, None, None, None))

    def _recreate_cm(self) -> Self:
        return type(self)()  # each call of a decorated function has its own settings to put back


class precise(isolated):
    """`isolated`, and with float32 products at full precision.

    That setting belongs to the whole process, so a thread beside a user's model must not use this.
    """

    def __enter__(self) -> None:
        super().__enter__()
        for backend in _BACKENDS:
            if (setting := backend.fp32_precision) in ("tf32", "bf16"):
                self._undo.append(partial(setattr, backend, "fp32_precision", setting))
                backend.fp32_precision = "ieee"


def working_type(dtype: torch.dtype) -> torch.dtype:
    """The narrower of float32 and float64 that holds values of this type."""
    wide = dtype.itemsize > (4 if dtype.is_floating_point else 2)
    return torch.float64 if wide else torch.float32


def fits_float32(variance: float) -> bool:
    """Whether sums of squares at this scale stay far from float32's overflow and underflow."""
    return 1e-18 < variance < 1e18


@cache
def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


@cache
def has_kernels(device: torch.device) -> bool:
    """Whether the Triton kernels serve this device: NVIDIA's, from Ampere on, where Triton is."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return (
        nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and bool(find_spec("triton"))
    )


def fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware."""
    if device.type != "cpu":
        return has_kernels(device)
    return has_onednn() and torch.cpu._is_avx512_bf16_supported()


def noise(count: int, width: int, seed: int) -> Tensor:
    """Gaussian rows that leave torch's global random state alone."""
    generator = torch.Generator().manual_seed(seed % 2**63)
    return torch.randn(count, width, generator=generator, dtype=torch.float32, device="cpu")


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
