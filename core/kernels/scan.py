"""The first step of a scan in one read: cast, shift and mask the rows, and measure them.

The products that follow are plain ones, which cuBLAS has tuned for every card.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = {"ROWS": 16, "COLUMNS": 256}
LAUNCH = {"num_warps": 4}


@triton.jit(do_not_specialize=["count"])  # so that ragged batches share one compilation
def centre_kernel(
    rows_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    block_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stream_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For a few rows of one stream. Their sum is a partial one, not an atomic, so runs repeat."""
    part, stream = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row = part * ROWS + tl.arange(0, ROWS)
    wanted = row < count
    if mask_ptr is not None:
        wanted &= tl.load(mask_ptr + row, mask=wanted, other=0) != 0
    rows_ptr += stream * stream_stride + row[:, None] * row_stride
    block_ptr += (stream * count + row[:, None]) * width
    totals_ptr += (stream * tl.num_programs(0) + part) * width
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        inside = column < width
        read = wanted[:, None] & inside[None, :]
        values = tl.load(rows_ptr + column.to(tl.int64)[None, :] * column_stride, read, other=0)
        shift = tl.load(shift_ptr + stream * width + column, inside, other=0)
        shifted = tl.where(read, values.to(tl.float32) - shift[None, :], 0)
        squares += shifted * shifted
        written = (row < count)[:, None] & inside[None, :]
        tl.store(block_ptr + column[None, :], shifted.to(block_ptr.dtype.element_ty), written)
        tl.store(totals_ptr + column, tl.sum(shifted, 0), inside)
    tl.store(lengths_ptr + stream * count + row, tl.sqrt_rn(tl.sum(squares, 1)), row < count)


def fused_centred(
    rows: Tensor, mask: Tensor | None, shift: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """`core.subspace.scan.centred` on CUDA, for a float32 shift."""
    count, (*streams, width) = len(rows), shift.shape
    rows, parts = rows if streams else rows[:, None], triton.cdiv(count, TILE["ROWS"])
    block = shift.new_empty(*streams, count, width, dtype=dtype)
    lengths, totals = shift.new_empty(*streams, count), shift.new_empty(*streams, parts, width)
    given = rows, None if mask is None else mask.contiguous(), shift.contiguous()
    with torch.cuda.device_of(rows):
        centre_kernel[parts, rows.shape[1]](
            *given, block, lengths, totals, count, width, *rows.stride(), **TILE, **LAUNCH
        )
    return block, lengths, totals.sum(-2)
