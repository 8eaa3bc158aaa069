"""The exact method's step: the sums of some rows and of their outer products."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce

import torch
from torch import Tensor

from eigenstream.core.linalg.products import summed_gram
from eigenstream.core.linalg.threads import THREADED, side_by_side
from eigenstream.core.subspace.scan import shifted_blocks

_NARROW = 1024  # the width up to which a block's whole product is cheap to mirror and add
_LANES = 1 << 26  # how many sums the threads may hold between them


def moment_sums(rows: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 sums of X's rows and XᵀX, for X = rows − shift, with products in shift's type."""
    count, width = rows.shape
    if not rows.is_cpu or count * width**2 < THREADED[shift.dtype]:
        size = max(2000, 800_000 // width) if rows.is_cpu else 1 << 15
        return _sums(rows, shift, summed_gram, size)
    lanes = min(torch.get_num_threads(), max(count // 512, 1))
    lanes = lanes if lanes * width**2 <= _LANES else 1
    if width <= _NARROW:
        work = partial(_sums, shift=shift, product=_symmetric, size=4096)
    elif shift.dtype == torch.float32:  # a power of two would make the transposes miss the cache
        work = partial(_sums, shift=shift, product=summed_gram, size=1000)
    else:
        work, lanes = partial(_sums, shift=shift, product=_symmetric, size=4096), 1
    totals, products = zip(*side_by_side(work, rows.detach().chunk(lanes)), strict=True)
    return reduce(Tensor.add_, totals), reduce(Tensor.add_, products)


def _sums(
    rows: Tensor, shift: Tensor, product: Callable[[Iterable[Tensor]], Tensor], size: int
) -> tuple[Tensor, Tensor]:
    total = torch.zeros_like(shift, dtype=torch.float64)

    def columns() -> Iterator[Tensor]:
        for block in shifted_blocks(rows, shift, size):
            total.add_(block.sum(0))
            yield block.T

    return total, product(columns()).double()


def _symmetric(parts: Iterable[Tensor]) -> Tensor:
    """`summed_gram` by NumPy's BLAS, which computes one triangle.

    In float64 it also uses AVX-512 on processors where torch's does not.
    """
    arrays = (part.numpy() for part in parts)
    return reduce(Tensor.add_, (torch.from_numpy(array @ array.T) for array in arrays))
