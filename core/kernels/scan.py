"""Xᵀ(X·V) in two reads of X, with the cast, shift, mask and finite check fused in.

The worker runs it on a batch, and the server on its stack of summaries, with age weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace.scan import Sums, most_unseen

# Tiles, by whether the products are bfloat16. float32 ones take three passes and more registers.
CODES = {
    True: {"ROWS": 64, "COLUMNS": 64, "RANK": 128},
    False: {"ROWS": 64, "COLUMNS": 32, "RANK": 64},
}
CROSS = {
    True: {"ROWS": 32, "COLUMNS": 128, "RANK": 128},
    False: {"ROWS": 32, "COLUMNS": 64, "RANK": 64},
}
LAUNCH = {"num_warps": 8, "num_stages": 2}
_PROGRAMS = 256  # enough to fill the largest card twice over


@triton.jit
def _load_shifted(
    rows_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    wanted: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    inside = wanted[:, None] & (column < width)[None, :]
    places = row[:, None] * row_stride + column.to(tl.int64)[None, :] * column_stride
    values = tl.load(rows_ptr + places, mask=inside, other=0).to(tl.float32)
    shift = tl.load(shift_ptr + column, mask=column < width, other=0)
    return tl.where(inside, values - shift[None, :], 0), values


@triton.jit
def codes_kernel(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    test_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    energy_ptr: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    rank: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    """codes = weight·(row − shift)·Vᵀ. A row's energy is −1 if masked and −2 if not finite."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    code = tl.program_id(1) * RANK + tl.arange(0, RANK)
    weight = tl.load(weights_ptr + row, mask=row < count, other=0)
    total = tl.zeros((ROWS, RANK), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        block, raw = _load_shifted(
            rows_ptr, shift_ptr, row, column, weight > 0, width, row_stride, column_stride
        )
        squares += block * block + raw * 0  # NaN if the row is not finite; inf if it only overflows
        inside = (column < width)[:, None] & (code < rank)[None, :]
        test_matrix = tl.load(
            test_ptr + code[None, :] * width + column[:, None], mask=inside, other=0
        )
        total = tl.dot(block.to(test_matrix.dtype), test_matrix, total, input_precision="tf32x3")
    energy = tl.sum(squares, 1)
    energy = tl.where(weight > 0, tl.where(energy >= 0, energy, -2), -1)
    codes = tl.where((energy >= 0)[:, None], total * weight[:, None], 0)
    inside = (row < count)[:, None] & (code < rank)[None, :]
    places = row[:, None] * rank + code[None, :]
    tl.store(codes_ptr + places, codes.to(codes_ptr.dtype.element_ty), mask=inside)
    if tl.program_id(1) == 0:
        tl.store(energy_ptr + row, energy, mask=row < count)


@triton.jit
def cross_kernel(
    rows_ptr: tl.tensor,
    energy_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    rank: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    """For one span of rows: codesᵀ·(rows − shift), and below it the sum of those rows."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    code = tl.program_id(1) * RANK + tl.arange(0, RANK)
    part = tl.program_id(2).to(tl.int64)
    cross = tl.zeros((RANK, COLUMNS), tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, span, ROWS):
        row = part * span + start + tl.arange(0, ROWS)
        good = tl.load(energy_ptr + row, mask=row < count, other=-1) >= 0
        block, _ = _load_shifted(
            rows_ptr, shift_ptr, row, column, good, width, row_stride, column_stride
        )
        inside = (code < rank)[:, None] & good[None, :]
        codes = tl.load(codes_ptr + row[None, :] * rank + code[:, None], mask=inside, other=0)
        cross = tl.dot(codes, block.to(codes.dtype), cross, input_precision="tf32x3")
        total += block
    out_ptr += part * (rank + 1) * width
    inside = (code < rank)[:, None] & (column < width)[None, :]
    tl.store(out_ptr + code[:, None] * width + column[None, :], cross, mask=inside)
    if tl.program_id(1) == 0:
        tl.store(out_ptr + rank * width + column, tl.sum(total, 0), mask=column < width)


def weighted_products(
    rows: Tensor, weights: Tensor, shift: Tensor, test_matrix: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, each row's energy or flag, and [codesᵀ·rows; the rows' sum]. Never syncs."""
    (count, width), rank = rows.shape, len(test_matrix)
    codes, energy = test_matrix.new_empty(count, rank), weights.new_empty(count)
    sizes = (count, width, rank, *rows.stride())
    first, second = (tiles[test_matrix.dtype == torch.bfloat16] for tiles in (CODES, CROSS))
    grid = triton.cdiv(count, first["ROWS"]), triton.cdiv(rank, first["RANK"])
    codes_kernel[grid](rows, weights, shift, test_matrix, codes, energy, *sizes, **first, **LAUNCH)

    tiles = triton.cdiv(width, second["COLUMNS"]), triton.cdiv(rank, second["RANK"])
    parts = triton.cdiv(_PROGRAMS, tiles[0] * tiles[1])
    span = second["ROWS"] * triton.cdiv(count, second["ROWS"] * parts)
    out = weights.new_empty(triton.cdiv(count, span), rank + 1, width)
    cross_kernel[(*tiles, len(out))](
        rows, energy, shift, codes, out, *sizes, span, **second, **LAUNCH
    )
    return codes, energy, out.sum(0)  # partial sums, not atomics, so that runs repeat exactly


def fused_scan(rows: Tensor, mask: Tensor | None, shift: Tensor, test_matrix: Tensor) -> Sums:
    """`core.subspace.scan.scan` on CUDA. It waits for the device once, to read four numbers."""
    weights = rows.new_ones(len(rows), dtype=torch.float32) if mask is None else mask.float()
    with torch.cuda.device_of(rows):
        codes, energy, out = weighted_products(
            rows, weights, shift.float(), test_matrix.contiguous()
        )
    codes = codes.float()
    figures = torch.stack([energy >= 0, energy == -2, energy.clamp_min(0)]).double().sum(1)
    figures = torch.cat([figures, most_unseen(energy.double(), codes)[None]])
    count, dropped, total, unseen = figures.tolist()
    return Sums(
        count=int(count),
        dropped=int(dropped),
        weight=count,
        energy=total,
        total=out[-1].double(),
        code_total=codes.sum(0).double(),
        code_gram=matmul(codes.T, codes).double(),
        cross=out[:-1],
        unseen=unseen,
    )
