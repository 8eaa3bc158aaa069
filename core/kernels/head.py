"""A panel of Modified Gram-Schmidt, and the correction, in float64."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eigenstream.core.kernels.tiles import load_tile, store_tile
from eigenstream.core.linalg.gram_schmidt import DECAY, PANEL

TILE = 32  # float64 takes two registers a value
# With eight warps the correction spills registers on an H100, under Triton 3.7.
PANEL_LAUNCH, CORRECT_LAUNCH = {"num_warps": 8, "num_stages": 1}, {"num_warps": 4, "num_stages": 1}


@triton.jit(do_not_specialize=["size"])
def panel_kernel(
    gram_ptr: tl.tensor,
    floor_ptr: tl.tensor,
    mixing_ptr: tl.tensor,
    order_ptr: tl.tensor,
    count_ptr: tl.tensor,
    size: tl.tensor,
    DECAY: tl.constexpr,
    PANEL: tl.constexpr,
) -> None:
    """`gram_schmidt.eliminate` in one launch. Each step needs the last, so it is one program."""
    index, floor = tl.arange(0, PANEL), tl.load(floor_ptr)
    inside = index < size
    gram = load_tile(gram_ptr, index, index, size, size)
    mixing = (index[:, None] == index[None, :]).to(tl.float64)
    residual = tl.load(gram_ptr + index * (size + 1), mask=inside, other=0)
    least = tl.maximum(DECAY * residual, floor * floor)
    length, pivot = tl.max(tl.where(residual > least, residual, 0), 0, return_indices=True)
    count = 0
    while length > 0:
        pick = tl.where(index == pivot, 1 / tl.sqrt(length), 0)
        along = tl.sum(gram * pick[:, None], 0)
        row = tl.sum(mixing * pick[:, None], 0)
        tl.store(mixing_ptr + count * size + index, row, mask=inside)
        tl.store(order_ptr + count, pivot)
        count += 1
        gram -= along[:, None] * along[None, :]
        mixing -= along[:, None] * row[None, :]
        residual = tl.where(index == pivot, 0, residual - along * along)
        length, pivot = tl.max(tl.where(residual > least, residual, 0), 0, return_indices=True)
    unused = inside & (index >= count)
    places = index[:, None] * size + index[None, :]
    tl.store(mixing_ptr + places, 0, mask=unused[:, None] & inside[None, :])
    tl.store(order_ptr + index, -1, mask=unused)
    tl.store(count_ptr, count)


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def correct_kernel(
    base_ptr: tl.tensor,
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    right_row_stride: tl.tensor,
    right_column_stride: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """out = base + factor·left·right: each half of the correction."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float64)
    for start in range(0, depth, TILE):
        inner = start + tl.arange(0, TILE)
        places = inner[:, None] * right_row_stride + column[None, :] * right_column_stride
        inside = (inner < depth)[:, None] & (column < columns)[None, :]
        right = tl.load(right_ptr + places, mask=inside, other=0)
        total += tl.dot(load_tile(left_ptr, row, inner, rows, depth), right)
    total = load_tile(base_ptr, row, column, rows, columns) + tl.load(factor_ptr) * total
    store_tile(out_ptr, row, column, rows, columns, total)


def fused_eliminate(gram: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The host does not learn how many rows were accepted, so zero rows follow them."""
    gram, size = gram.contiguous(), len(gram)
    order, count = (gram.new_empty(shape, dtype=torch.long) for shape in ((size,), ()))
    found = torch.empty_like(gram), order, count
    with torch.cuda.device_of(gram):
        panel_kernel[(1,)](gram, floor, *found, size, DECAY, PANEL, **PANEL_LAUNCH)
    return found


def fused_correct(weight: Tensor, basis: Tensor, targets: Tensor, gain: float) -> Tensor:
    def add_product(base: Tensor, left: Tensor, right: Tensor, factor: float) -> Tensor:
        base, left = base.contiguous(), left.contiguous()
        out = torch.empty_like(base)
        grid = triton.cdiv(len(base), TILE), triton.cdiv(base.shape[1], TILE)
        sizes = (*base.shape, len(right), *right.stride())
        correct_kernel[grid](
            base, left, right, base.new_full((1,), factor), out, *sizes, TILE, **CORRECT_LAUNCH
        )
        return out

    with torch.cuda.device_of(weight):
        return add_product(weight, add_product(targets.T, weight, basis.T, -1), basis, gain)
