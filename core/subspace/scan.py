"""The worker's step: one read of some rows against a test matrix, giving sums that add up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from eigenstream.core.devices import has_kernels
from eigenstream.core.linalg.blocks import block_size, padded_length, shifted_blocks
from eigenstream.core.linalg.precision import finite_rows, working_type
from eigenstream.core.linalg.products import gram, matmul


@dataclass(frozen=True)
class Sums:
    """Sums over shifted rows X and their codes Y = X·Vᵀ. All but `cross` are float64."""

    count: int
    dropped: int  # rows left out because they were not finite
    weight: float
    energy: float  # ‖X‖²
    total: Tensor  # the sum of X's rows
    code_total: Tensor  # the sum of Y's rows
    code_gram: Tensor  # YᵀY, of the very Y that went into `cross`
    cross: Tensor  # YᵀX
    unseen: float = 0.0  # the most energy that one row has outside V's span; lost in a sum

    def __add__(self, other: Sums) -> Sums:
        *pairs, _ = zip(vars(self).values(), vars(other).values(), strict=True)
        return Sums(*(a + b for a, b in pairs))

    def faded(self, factor: float) -> Sums:
        _, _, *sums = vars(self).values()
        return Sums(self.count, self.dropped, *(value * factor for value in sums))


def most_unseen(energies: Tensor, codes: Tensor) -> Tensor:
    """`Sums.unseen`, from each row's energy and codes, with 3% to spare for bfloat16's rounding."""
    outside = energies - 1.03 * codes.square().sum(1)
    return torch.cat([outside, outside.new_zeros(1)]).max()


def scan(rows: Tensor, mask: Tensor | None, shift: Tensor, test_matrix: Tensor) -> Sums:
    """Sum the finite rows that `mask` marks. The products run in the test matrix's type.

    `shift` must be exact in the rows' working type, and should lie near their mean.
    """
    narrow = torch.float64 not in (working_type(rows.dtype), test_matrix.dtype)
    if narrow and has_kernels(rows.device):
        from eigenstream.core.kernels.scan import fused_scan

        return fused_scan(rows, mask, shift, test_matrix)
    return blocked_scan(rows if mask is None else rows[mask], shift, test_matrix)


def blocked_scan(rows: Tensor, shift: Tensor, test_matrix: Tensor, dropped: int = 0) -> Sums:
    """`scan` in plain torch."""
    wide = torch.promote_types(dtype := test_matrix.dtype, torch.float32)
    shift = shift.to(torch.promote_types(working_type(rows.dtype), wide))
    size = block_size(rows)
    longest = padded_length(len(rows), size)
    narrow = None if dtype == shift.dtype else test_matrix.new_empty(longest, len(shift))
    # A thread that sums the very rows it has just centred finds them in its own cache.
    most = max(1, min(torch.get_num_threads(), longest // 512))
    cross = shift.new_zeros(most if dtype == torch.bfloat16 else 1, *test_matrix.shape, dtype=wide)
    codes, totals, norms = [], [], []
    for block in shifted_blocks(rows, shift, size):
        lanes = math.gcd(len(block), most)
        split = lanes, len(block) // lanes
        totals.append(block.unflatten(0, split).sum(1))
        norms.append(torch.linalg.vector_norm(block, dim=1))
        if narrow is not None:
            block = narrow[: len(block)].copy_(block)
        codes.append(matmul(block, test_matrix.T))
        if dtype == torch.bfloat16:
            cross[:lanes].add_(codes[-1].unflatten(0, split).mT @ block.unflatten(0, split))
        else:
            cross += matmul(codes[-1].T, block)
    energies = torch.cat(norms).double().square()
    if not (energy := energies.sum()).isfinite() and not (finite := finite_rows(rows)).all():
        return blocked_scan(rows[finite], shift, test_matrix, int((~finite).sum()))
    code = torch.cat([part.T for part in codes], 1).to(wide).T  # by column, as `gram` reads them
    return Sums(
        count=len(rows),
        dropped=dropped,
        weight=float(len(rows)),
        energy=float(energy),
        total=torch.cat(totals).sum(0, dtype=torch.float64),
        code_total=code.sum(0).double(),
        code_gram=gram(code.T).double(),
        cross=reduce(Tensor.add_, cross),
        unseen=float(most_unseen(energies, code)),
    )
