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


@triton.jit
def panel_kernel(
    panel_ptr: tl.tensor,
    floor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    order_ptr: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    DECAY: tl.constexpr,
    PANEL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`gram_schmidt.eliminate` in one launch. Places past the accepted rows get order −1."""
    index = tl.arange(0, PANEL)
    gram = tl.zeros((PANEL, PANEL), tl.float64)
    for start in range(0, width, TILE):
        column = start + tl.arange(0, TILE)
        block = load_tile(panel_ptr, index, column, size, stride)
        block = tl.where((column < width)[None, :], block, 0)  # the targets take no part
        gram += tl.dot(block, tl.trans(block))
    mixing = (index[:, None] == index[None, :]).to(tl.float64)
    eye = mixing
    least = tl.maximum(DECAY * tl.sum(gram * eye, 1), tl.load(floor_ptr))
    taken = tl.zeros((PANEL, PANEL), tl.float64)
    for step in range(size):
        residual = tl.sum(gram * eye, 1)
        length, pivot = tl.max(tl.where(residual > least, residual, 0), 0, return_indices=True)
        tl.store(order_ptr + step, tl.where(length > 0, pivot, -1))
        scale = tl.where(length > 0, 1 / tl.sqrt(tl.where(length > 0, length, 1)), 0)
        pick = tl.where(index == pivot, scale, 0)
        along = tl.sum(gram * pick[:, None], 0)
        row = tl.sum(mixing * pick[:, None], 0)
        gram -= along[:, None] * along[None, :]
        mixing -= along[:, None] * row[None, :]
        taken = tl.where((index == step)[:, None], row[None, :], taken)
    for start in range(0, stride, TILE):
        column = start + tl.arange(0, TILE)
        block = tl.dot(taken, load_tile(panel_ptr, index, column, size, stride))
        store_tile(out_ptr, index, column, size, stride, block)


@triton.jit
def correct_kernel(
    base_ptr: tl.tensor,
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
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
        inside = (inner < depth)[:, None] & (column < width)[None, :]
        right = tl.load(right_ptr + places, mask=inside, other=0)
        total += tl.dot(load_tile(left_ptr, row, inner, height, depth), right)
    total = load_tile(base_ptr, row, column, height, width) + tl.load(factor_ptr) * total
    store_tile(out_ptr, row, column, height, width, total)


def fused_panel(panel: Tensor, width: int, floor: float) -> tuple[Tensor, Tensor]:
    panel = panel.contiguous()
    out, order = torch.empty_like(panel), panel.new_empty(len(panel), dtype=torch.long)
    least = panel.new_full((1,), floor**2)  # a scalar argument would be rounded to float32
    sizes = len(panel), width, panel.shape[1]
    with torch.cuda.device_of(panel):
        panel_kernel[(1,)](panel, least, out, order, *sizes, DECAY, PANEL, TILE, **PANEL_LAUNCH)
    order = order[order >= 0]
    return out[: len(order)], order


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
