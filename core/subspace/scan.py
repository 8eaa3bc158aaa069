"""The worker's step: one read of some rows against a test matrix, giving sums that add up."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from eigenstream.core.devices import has_kernels
from eigenstream.core.linalg.blocks import block_size, padded_length, shifted_blocks
from eigenstream.core.linalg.precision import wider, working_type
from eigenstream.core.linalg.products import gram, matmul, wide_matmul
from eigenstream.core.subspace.lost import LOST_ROWS, draw_labels, draw_signs, signed_sums

# Each row of data has these codes: its random signs, a one, and its product with the test matrix.
SIGNS, ONE, CODES = slice(LOST_ROWS), slice(LOST_ROWS, LOST_ROWS + 1), slice(LOST_ROWS + 1, None)
_ROUNDING = 1.03  # bfloat16's may take this factor off a row's energy
_BLOCK_ROWS = 1 << 16  # in one product. A tensor core rounds its long sums towards zero.


@dataclass(frozen=True)
class Sums:
    """Sums over shifted rows X, for C = [S | 1 | Y]: their signs, ones, and codes Y = X·Vᵀ."""

    count: int
    weight: float
    energy: Tensor  # ‖X‖², in float64
    cross: Tensor  # CᵀX
    gram: Tensor  # Cᵀ[1 | Y], of the very Y that went into `cross`

    def __add__(self, other: Sums) -> Sums:
        return Sums(**{name: own + getattr(other, name) for name, own in vars(self).items()})

    def faded(self, factor: float) -> Sums:
        """As if X, Y and the ones had been multiplied by √factor. The signs stay as they are."""
        scale = self.cross.new_full((self.cross.shape[-2], 1), factor)
        scale[SIGNS] = math.sqrt(factor)
        cross, gram = self.cross * scale, self.gram * scale
        return Sums(self.count, self.weight * factor, self.energy * factor, cross, gram)


@dataclass(frozen=True)
class Scan:
    """A batch's sums, and the most energy that one of its rows has outside the test matrix."""

    sums: Sums
    unseen: Tensor

    @classmethod
    def of(cls, cross: Tensor, gram: Tensor, squares: Tensor, code_lengths: Tensor) -> Scan:
        """`squares` are the rows' squared lengths."""
        count, energy = squares.shape[-1], squares.sum(-1, dtype=torch.float64)
        unseen = squares.addcmul(code_lengths, code_lengths, value=-_ROUNDING).amax(-1)
        return cls(Sums(count, float(count), energy, cross, gram), unseen)

    def __add__(self, other: Scan) -> Scan:
        return Scan(self.sums + other.sums, self.unseen.maximum(other.unseen))

    def counting(self, count: int) -> Sums:
        """The sums, once it is known how many of the rows their mask let through."""
        return replace(self.sums, count=count, weight=float(count))


def scan(rows: Tensor, mask: Tensor | None, shift: Tensor, test_matrix: Tensor, seed: int) -> Scan:
    """Sum the rows that `mask` marks. The products run in the test matrix's type. It never waits.

    `shift` must be exact in the rows' working type, and should lie near their mean.
    """
    wide = torch.promote_types(working_type(rows.dtype), test_matrix.dtype)
    if rows.is_cpu and rows.ndim == 2 and mask is None:
        return _blocked_scan(rows, shift.to(wide), test_matrix, seed)
    size = min(block_size(rows), _BLOCK_ROWS)
    if mask is None and len(rows) > size:
        blocks = enumerate(rows.split(size))
        scans = (scan(block, None, shift, test_matrix, hash((seed, n))) for n, block in blocks)
        return reduce(Scan.__add__, scans)
    centre = centred
    if wide == torch.float32 and has_kernels(rows.device):
        from eigenstream.core.kernels.scan import fused_centred as centre
    block, squares, total = centre(rows, mask, shift.to(wide), test_matrix.dtype)
    ones = block.new_ones(len(rows)) if mask is None else mask
    found = scan_block(block, ones, squares, test_matrix, seed)
    found.sums.cross[..., LOST_ROWS, :] = total  # from before the rounding, which may have a bias
    return found


def centred(
    rows: Tensor, mask: Tensor | None, shift: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """rows − shift as `dtype`, and zero outside the mask; their squared lengths; and their sum."""
    block = (rows.to(shift.dtype) - shift).movedim(0, -2)
    block = block if mask is None else block.where(mask[:, None], 0)
    return block.to(dtype), torch.linalg.vector_norm(block, dim=-1).square(), block.sum(-2)


def scan_block(
    block: Tensor, ones: Tensor, squares: Tensor, test_matrix: Tensor, seed: int
) -> Scan:
    """`scan` of shifted rows in three products. A row's `ones` is the root of its weight."""
    *streams, count, _ = block.shape
    codes = matmul(block, test_matrix.mT)
    shared = draw_signs(count, seed, codes), ones[:, None]
    every = torch.cat([*(part.expand(*streams, -1, -1) for part in shared), codes], -1)
    exact = every if every.dtype == torch.bfloat16 else every.double()
    small = wide_matmul(exact.mT, exact)
    cross = wide_matmul(every.mT, block)
    code_lengths = torch.linalg.vector_norm(codes, dim=-1, dtype=cross.dtype)
    return Scan.of(cross, small[..., LOST_ROWS:], squares, code_lengths)


def _blocked_scan(rows: Tensor, shift: Tensor, test_matrix: Tensor, seed: int) -> Scan:
    """`scan` in blocks that stay in a CPU's cache, with the signs' products as sums by label."""
    wide = torch.promote_types(dtype := test_matrix.dtype, torch.float32)
    count, size = len(rows), block_size(rows)
    longest = padded_length(count, size)
    narrow = None if dtype == shift.dtype else test_matrix.new_empty(longest, len(shift))
    # A thread that multiplies the very rows it has just centred finds them in its own cache.
    most = max(1, min(torch.get_num_threads(), longest // 512))
    cross = shift.new_zeros(most if dtype == torch.bfloat16 else 1, *test_matrix.shape, dtype=wide)
    labels = draw_labels(count, seed, rows.device)
    by_label, codes, norms = shift.new_zeros(2 * LOST_ROWS, len(shift)), [], []
    for block, own in zip(shifted_blocks(rows, shift, size), labels.split(size), strict=True):
        lanes = math.gcd(len(block), most)
        split = lanes, len(block) // lanes
        by_label.index_add_(0, own, block[: len(own)])
        norms.append(torch.linalg.vector_norm(block, dim=1))
        if narrow is not None:
            block = narrow[: len(block)].copy_(block)
        codes.append(matmul(block, test_matrix.T))
        if dtype == torch.bfloat16:
            cross[:lanes].add_(codes[-1].unflatten(0, split).mT @ block.unflatten(0, split))
        else:
            cross += matmul(codes[-1].T, block)
    code = shift.new_zeros(sum(map(len, codes)), 1 + len(test_matrix), dtype=wider(dtype))
    code[:count, 0], code[:, 1:] = 1, torch.cat(codes)
    code_sums = code.new_zeros(2 * LOST_ROWS, code.shape[1]).index_add_(0, labels, code[:count])
    small = torch.cat([signed_sums(code_sums), gram(code.T)])
    rest = signed_sums(by_label), by_label.sum(0, keepdim=True)
    large = torch.cat([*(part.to(wide) for part in rest), reduce(Tensor.add_, cross)])
    squares = torch.cat(norms)[:count].double().square()
    return Scan.of(large, small, squares, torch.linalg.vector_norm(code[:count, 1:], dim=1))
