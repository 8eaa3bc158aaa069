"""Matrix products at a known precision, by the fastest route that the device has."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ContextDecorator
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from eigenstream.core.errors import NonFiniteRowError

_MKLDNN: Any = torch.backends.mkldnn
_BACKENDS = (torch.backends.cuda.matmul, _MKLDNN.matmul, _MKLDNN.conv)
_PANELLED = 256  # the size from which a Gram matrix is worth computing in panels
_SMALL_PRODUCT = 1 << 21  # multiply-adds below which oneDNN's set-up outweighs its speed


class isolated(ContextDecorator):
    """Shut out this thread's autograd, inference mode and autocast.

    Small batches pass through here, so it does nothing about what is already off.
    """

    def __enter__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        if torch.is_inference_mode_enabled():
            self._enter(torch.inference_mode(False))
        if torch.is_grad_enabled():
            torch._C._set_grad_enabled(False)
            self._undo.append(partial(torch._C._set_grad_enabled, True))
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
def _onednn() -> bool:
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
    return _onednn() and torch.cpu._is_avx512_bf16_supported()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """left·right. For float32, oneDNN uses AVX-512 on processors where torch's BLAS does not."""
    large = left.numel() * right.shape[1] >= _SMALL_PRODUCT
    if not (large and left.dtype == torch.float32 and left.is_cpu and _onednn()):
        return left @ right
    product: Tensor
    if left.stride(1) == 1 or right.shape[1] >= _PANELLED:
        dense = right if right.T.is_contiguous() else right.contiguous()
        product = torch.ops.mkldnn._linear_pointwise(left, dense.T, None, "none", [], "")
    elif left.numel() * right.shape[1] >= 4 * _SMALL_PRODUCT:
        # A 1×1 convolution's gradient is this product, without the cost of transposing `left`.
        outputs, inputs = (rows[None, :, None].permute(0, 3, 1, 2) for rows in (left.T, right))
        shape = len(left), right.shape[1], 1, 1
        product = conv2d_weight(inputs, shape, outputs)[..., 0, 0]
    else:
        product = left @ right
    return product


def grain(count: int) -> int:
    """What to round a number of rows to, so that few lengths occur.

    oneDNN takes half a millisecond or more to compile a product for each new shape.
    """
    return 1 << max(count.bit_length() - 4, 0)


def project(rows: Tensor, basis: Tensor) -> Tensor:
    """rows·basisᵀ, for batches whose length varies."""
    count = rows.shape[0]
    odd = count % grain(count)
    if not odd or not rows.is_cpu or not _SMALL_PRODUCT <= count * basis.numel() < 1 << 30:
        return matmul(rows, basis.T)
    return torch.cat([matmul(rows[:-odd], basis.T), rows[-odd:] @ basis.T])


def gram(vectors: Tensor) -> Tensor:
    """vectors·vectorsᵀ."""
    return summed_gram([vectors]) if len(vectors) >= _PANELLED else matmul(vectors, vectors.T)


def summed_gram(parts: Iterable[Tensor]) -> Tensor:
    """The sum of part·partᵀ. On the CPU it computes little more than one triangle."""
    panels: dict[int, Tensor] = {}
    for part in parts:
        size = len(part)
        step = size if size < _PANELLED or not part.is_cpu else 128 if size <= 1024 else 256
        part = part.contiguous() if step < size and part.dtype == torch.float32 else part
        for start in range(0, size, step):
            panel = matmul(part[start:], part[start : start + step].T)
            panels[start] = panels[start].add_(panel) if start in panels else panel
    if len(panels) == 1:
        return panels[0]
    out = part.new_empty(size, size)
    for start, panel in panels.items():
        out[start:, start : start + step] = panel
        out[start : start + step, start + step :] = panel[step:].T
    return out


def block_size(rows: Tensor) -> int:
    """How many rows, on the CPU, stay in cache through several operations."""
    budget = 1 << 20 if rows.is_cpu else 1 << 27
    return max(256, 1 << (budget // rows.shape[1]).bit_length())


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
