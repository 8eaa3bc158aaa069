"""The first step of a scan in one read: cast, shift and mask the rows, and measure them.

The products that follow are plain ones, which cuBLAS has tuned for every card.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = {"ROWS": 16, "COLUMNS": 256, "STEPS": 8}
LAUNCH = {"num_warps": 4}


@triton.jit(do_not_specialize=["count"])  # so that ragged batches share one compilation
def centre_kernel(
    rows_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    block_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stream_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """For some rows and columns of one stream. Its sums are partial, not atomic, so runs repeat."""
    part, stream = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    shift = tl.load(shift_ptr + stream * width + column, inside, other=0)
    rows_ptr += stream * stream_stride + column.to(tl.int64)[None, :] * column_stride
    block_ptr += stream * count * width + column[None, :]
    squares_ptr += (stream * tl.num_programs(1) + tl.program_id(1)) * count
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        row = (part * STEPS + step) * ROWS + tl.arange(0, ROWS)
        wanted = row < count
        if mask_ptr is not None:
            wanted &= tl.load(mask_ptr + row, mask=wanted, other=0) != 0
        read = wanted[:, None] & inside[None, :]
        values = tl.load(rows_ptr + row[:, None] * row_stride, read, other=0)
        shifted = tl.where(read, values.to(tl.float32) - shift[None, :], 0)
        totals += shifted
        written = (row < count)[:, None] & inside[None, :]
        tl.store(block_ptr + row[:, None] * width, shifted.to(block_ptr.dtype.element_ty), written)
        tl.store(squares_ptr + row, tl.sum(shifted * shifted, 1), row < count)
    totals_ptr += (stream * tl.num_programs(0) + part) * width
    tl.store(totals_ptr + column, tl.sum(totals, 0), inside)


def fused_centred(
    rows: Tensor, mask: Tensor | None, shift: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """`core.subspace.scan.centred` on CUDA, for a float32 shift."""
    count, (*streams, width) = len(rows), shift.shape
    rows = rows if streams else rows[:, None]
    parts, spans = -(-count // (TILE["ROWS"] * TILE["STEPS"])), -(-width // TILE["COLUMNS"])
    block = shift.new_empty(*streams, count, width, dtype=dtype)
    squares = shift.new_empty(*streams, spans, count)
    totals = shift.new_empty(*streams, parts, width)
    given = rows, None if mask is None else mask.contiguous(), shift.contiguous()
    with torch.cuda.device_of(rows):
        centre_kernel[parts, spans, rows.shape[1]](
            *given, block, squares, totals, count, width, *rows.stride(), **TILE, **LAUNCH
        )
    return block, squares.sum(-2), totals.sum(-2)
