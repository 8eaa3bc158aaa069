"""Matrix products at the precision of their operands, whatever the process has allowed torch.

docs/performance.md gives what each special route here saves.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eigenstream.core.devices import cpu_has
from eigenstream.core.linalg.threads import repays_threads, side_by_side

_MKLDNN: Any = torch.backends.mkldnn
_HUGE = 1 << 25  # bytes from which glibc maps new pages for every allocation


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """left·right. Every product of float32 tensors in the core goes through here."""
    if left.dtype == torch.float32 and _rounds_float32(left.device):
        return (left.double() @ right.double()).float()
    plain = left.ndim == right.ndim == 2 and left.is_cpu and right.numel()
    if left.dtype == torch.float64 or not (plain and cpu_has("avx512_f")):
        return left @ right
    # oneDNN uses AVX-512 where torch's BLAS does not. Its public operator copies both operands.
    dense = right if right.T.is_contiguous() else right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, dense.T, None, "none", [], "")
    return product


def wide_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`matmul`, except that the sums of bfloat16 products are kept in float32."""
    if left.dtype != torch.bfloat16:
        return matmul(left, right)
    if not left.is_cuda:
        return matmul(left.float(), right.float())
    return (torch.mm if left.ndim == 2 else torch.bmm)(left, right, out_dtype=torch.float32)


def gram(vectors: Tensor) -> Tensor:
    """vectors·vectorsᵀ."""
    return matmul(vectors, vectors.mT)


def affine(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """rows·weightᵀ + bias."""
    if rows.dtype != torch.float64 or not repays_threads(rows, len(weight), rows.dtype):
        return matmul(rows, weight.T).add_(bias)
    out, lanes = new_rows(rows, len(rows), len(weight)), torch.get_num_threads()
    jobs = list(zip(rows.detach().chunk(lanes), out.chunk(lanes), strict=True))
    side_by_side(partial(_product_by_numpy, weight), jobs)
    return out.add_(bias)


def new_rows(like: Tensor, count: int, width: int) -> Tensor:
    """`new_empty`. NumPy asks for huge pages, which are several times as quick to touch first."""
    if not like.is_cpu or count * width * like.itemsize < _HUGE:
        return like.new_empty(count, width)
    return torch.from_numpy(np.empty((count, width * like.itemsize), np.uint8)).view(like.dtype)


def _rounds_float32(device: torch.device) -> bool:
    """Whether the process lets this device round float32 to TF32 or bfloat16 within a product."""
    if device.type == "cuda":
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    able = cpu_has("amx_bf16") or cpu_has("bf16")  # Intel's and Arm's matrix units
    return able and _MKLDNN.matmul.fp32_precision in ("tf32", "bf16")


def _product_by_numpy(weight: Tensor, job: tuple[Tensor, Tensor]) -> None:
    np.matmul(job[0].numpy(), weight.numpy(force=True).T, out=job[1].numpy())
