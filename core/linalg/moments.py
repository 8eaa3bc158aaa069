"""The sums of shifted rows and of their outer products."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from eigenstream.core.linalg.blocks import block_size, shifted_blocks
from eigenstream.core.linalg.products import gram
from eigenstream.core.linalg.threads import repays_threads, side_by_side

_LEAST_ROWS = 512  # for a thread, so that its product outweighs adding up its sums
_MOST_SUMS = 1 << 26  # that the threads may hold between them: 512 MB in float64


def moment_sums(rows: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 sums of X's rows and XᵀX, for X = rows − shift, with products in shift's type."""
    count, width = rows.shape
    if not repays_threads(rows, width, shift.dtype):
        return _sums(rows, shift, gram)
    lanes = min(torch.get_num_threads(), max(count // _LEAST_ROWS, 1))
    parts = rows.detach().chunk(lanes if lanes * width**2 <= _MOST_SUMS else 1)
    work = partial(_sums, shift=shift, product=_one_triangle)
    totals, products = zip(*side_by_side(work, parts), strict=True)
    return reduce(Tensor.add_, totals), reduce(Tensor.add_, products)


def _sums(
    rows: Tensor, shift: Tensor, product: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    total, products = torch.zeros_like(shift, dtype=torch.float64), None
    for block in shifted_blocks(rows, shift, max(4096, min(block_size(rows), 1 << 15))):
        total += block.sum(0)
        products = product(block.T) if products is None else products.add_(product(block.T))
    assert products is not None
    return total, products.double()


def _one_triangle(vectors: Tensor) -> Tensor:
    """`gram` by NumPy, which sees that both operands are one array, and does half the work."""
    array = vectors.numpy()
    return torch.from_numpy(array @ array.T)
