"""The sums of shifted rows and of their outer products."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from eigenstream.core.linalg.blocks import block_size, padded_length, shifted_blocks
from eigenstream.core.linalg.products import gram, matmul, wide_matmul
from eigenstream.core.linalg.threads import repays_threads, side_by_side

_LEAST_ROWS = 512  # for a thread, so that its product outweighs adding up its sums
_PANEL = 256  # channels
_MOST_SUMS = 1 << 26  # that the threads may hold between them: 512 MB in float64


def sample(rows: Tensor, count: int) -> Tensor:
    """About `count` of the rows. The stride is odd, so out of step with most sequence lengths."""
    return rows[:: len(rows) // count | 1]


def rough_mean(rows: Tensor, count: int = 32) -> Tensor:
    """The float64 mean of a sample. For a constant column it is exact."""
    origin = rows[0].double()
    return (sample(rows, count) - origin).mean(0).add_(origin)


def moment_sums(rows: Tensor, shift: Tensor, *, rough: bool = False) -> tuple[Tensor, Tensor]:
    """The float64 sums of X's rows and XᵀX, for X = rows − shift.

    The products are in shift's type, or in bfloat16 if they may be `rough`.
    """
    if rough:
        return _panel_sums(rows, shift)
    count, width = len(rows), rows.shape[-1]
    if rows.ndim > 2 or not repays_threads(rows, width, shift.dtype):
        return _sums(rows, shift, gram)
    lanes = min(torch.get_num_threads(), max(count // _LEAST_ROWS, 1))
    parts = rows.detach().chunk(lanes if lanes * width**2 <= _MOST_SUMS else 1)
    work = partial(_sums, shift=shift, product=_one_triangle)
    totals, products = zip(*side_by_side(work, parts), strict=True)
    return reduce(Tensor.add_, totals), reduce(Tensor.add_, products)


def _sums(
    rows: Tensor, shift: Tensor, product: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    totals, products = [], None
    for block in shifted_blocks(rows, shift, _block_rows(rows)):
        totals.append(block.sum(0).double())
        fresh = product(block.movedim(0, -1))
        products = fresh if products is None else products.add_(fresh)
    assert products is not None
    return reduce(Tensor.add_, totals), products.double()


def _panel_sums(rows: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """In bfloat16. A CPU makes only the panels on and below the diagonal, which halves the work.

    A value that repeats is always rounded the same way, so each channel is scaled to its true sum
    of squares at the end.
    """
    width = len(shift)
    total, squares = shift.new_zeros(2, width, dtype=torch.float64)
    products, step = shift.new_zeros(width, width), _PANEL if rows.is_cpu else width
    size, product = _block_rows(rows), matmul if rows.is_cpu else wide_matmul
    buffer = shift.new_empty(width * padded_length(len(rows), size), dtype=torch.bfloat16)
    for block in shifted_blocks(rows, shift, size):
        total += block.sum(0)
        channels = buffer[: block.numel()].view(width, -1)
        for target, source in zip(channels.split(step, 1), block.split(step), strict=True):
            target.copy_(source.T)  # in tiles, which a CPU's cache holds
        for start in range(0, width, step):
            panel, before = slice(start, start + step), slice(start + step)
            products[panel, before].add_(product(channels[panel], channels[before].T))
        squares += block.square_().sum(0)
    scale = (squares / products.diagonal()).sqrt().nan_to_num(1, posinf=1).float()
    products.mul_(scale).mul_(scale[:, None])
    return total, products.tril().add_(products.tril_(-1).T).double()


def _block_rows(rows: Tensor) -> int:
    return max(4096, min(block_size(rows), 1 << 15))


def _one_triangle(vectors: Tensor) -> Tensor:
    """`gram` by NumPy, which sees that both operands are one array, and does half the work."""
    array = vectors.numpy()
    return torch.from_numpy(array @ array.T)
