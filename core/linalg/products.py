"""Matrix products, by the fastest route that the device has."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from eigenstream.core.devices import cpu_has
from eigenstream.core.linalg.threads import THREADED, side_by_side

_MKLDNN: Any = torch.backends.mkldnn
_PANELLED = 256  # the size from which a Gram matrix is worth computing in panels
_SMALL = 1 << 21  # multiply-adds below which oneDNN's set-up outweighs its speed
_HUGE = 1 << 25  # bytes from which every allocation maps new pages


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """left·right. oneDNN uses AVX-512 on processors where torch's BLAS does not."""
    work = left.numel() * right.shape[1]
    if left.dtype == torch.float32 and _rounds_float32(left.device):
        return (left.double() @ right.double()).float()
    if work < _SMALL or left.dtype == torch.float64 or not left.is_cpu or not cpu_has("avx512_f"):
        return left @ right
    if left.stride(1) == 1 or right.shape[1] >= _PANELLED:
        dense = right if right.T.is_contiguous() else right.contiguous()
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, dense.T, None, "none", [], "")
        return product
    if work < 4 * _SMALL or len(left) >= _PANELLED or not right.is_contiguous():
        return left @ right
    # A 1×1 convolution's gradient is this product, without the cost of transposing `left`.
    outputs, inputs = (rows[None, :, None].permute(0, 3, 1, 2) for rows in (left.T, right))
    product = conv2d_weight(inputs, (len(left), right.shape[1], 1, 1), outputs)
    return product[..., 0, 0]


def _rounds_float32(device: torch.device) -> bool:
    """Whether the process lets float32 products on this device round to TF32 or bfloat16."""
    if device.type == "cuda":
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    setting = _MKLDNN.matmul.fp32_precision
    return setting in ("tf32", "bf16") and (cpu_has("amx_bf16") or cpu_has("bf16"))


def new_rows(like: Tensor, count: int, width: int) -> Tensor:
    """`new_empty`. NumPy asks for huge pages, which are several times as quick to touch first."""
    if not like.is_cpu or count * width * like.itemsize < _HUGE:
        return like.new_empty(count, width)
    return torch.from_numpy(np.empty((count, width * like.itemsize), np.uint8)).view(like.dtype)


def padding_multiple(count: int) -> int:
    """What to round a number of rows to, so that few lengths occur.

    oneDNN takes half a millisecond or more to compile a product for each new shape.
    """
    return 1 << max(count.bit_length() - 4, 0)


def affine(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """rows·weightᵀ + bias, for batches of any length."""
    count, outputs = rows.shape[0], weight.shape[0]
    work = count * weight.numel()
    if work < _SMALL or not rows.is_cpu:
        return matmul(rows, weight.T).add_(bias)
    out = new_rows(rows, count, outputs)
    if rows.dtype == torch.float64 and work >= THREADED[torch.float64]:
        lanes = torch.get_num_threads()
        jobs = list(zip(rows.detach().chunk(lanes), out.chunk(lanes), strict=True))
        side_by_side(partial(_affine_by_numpy, weight, bias), jobs)
        return out
    even, size = count - count % min(padding_multiple(count), 1024), 2 * block_size(out)
    for start in range(0, even, size):
        own = slice(start, min(start + size, even))
        torch.add(matmul(rows[own], weight.T), bias, out=out[own])
    torch.add(matmul(rows[even:], weight.T), bias, out=out[even:])
    return out


def _affine_by_numpy(weight: Tensor, bias: Tensor, job: tuple[Tensor, Tensor]) -> None:
    """In float64, NumPy's BLAS uses AVX-512 on processors where torch's does not."""
    rows, out = (tensor.numpy() for tensor in job)
    np.matmul(rows, weight.numpy(force=True).T, out=out)
    out += bias.numpy(force=True)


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
