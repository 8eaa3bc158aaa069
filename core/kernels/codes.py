"""The codes of many rows in one read of them: cast, shift and multiply, to float32's precision."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = {"ROWS": 128, "COLUMNS": 32, "RANK": 64}
LAUNCH = {"num_warps": 8, "num_stages": 3}


@triton.jit(do_not_specialize=["count"])
def codes_kernel(
    rows_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    basis_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    rank: tl.tensor,
    row_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    component = tl.program_id(1) * RANK + tl.arange(0, RANK)
    rows_ptr += tl.minimum(row, count - 1)[:, None] * row_stride
    basis_ptr += tl.minimum(component, rank - 1)[None, :] * width
    total = tl.zeros((ROWS, RANK), tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        inside = column < width
        values = tl.load(rows_ptr + column[None, :], inside[None, :], other=0).to(tl.float32)
        shifted = values - tl.load(mean_ptr + column, inside, other=0)[None, :]
        basis = tl.load(basis_ptr + column[:, None], inside[:, None], other=0)
        total = tl.dot(shifted, basis, total, input_precision="tf32x3")
    written = (row < count)[:, None] & (component < rank)[None, :]
    tl.store(out_ptr + row[:, None] * rank + component[None, :], total, written)


def fused_codes(rows: Tensor, mean: Tensor, basis: Tensor) -> Tensor:
    """`core.linalg.blocks.centred_codes` on CUDA, in float32, for rows with adjacent columns."""
    (count, width), rank = rows.shape, len(basis)
    out = mean.new_empty(count, rank)
    given = rows, mean.contiguous(), basis.contiguous()
    with torch.cuda.device_of(rows):
        codes_kernel[triton.cdiv(count, TILE["ROWS"]), triton.cdiv(rank, TILE["RANK"])](
            *given, out, count, width, rank, rows.stride(0), **TILE, **LAUNCH
        )
    return out
