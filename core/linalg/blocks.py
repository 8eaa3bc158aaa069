"""Working through rows in centred blocks, with no copy of them all."""

from collections.abc import Iterator

import torch
from torch import Tensor

from eigenstream.core.devices import has_kernels
from eigenstream.core.linalg.products import matmul

# The kernel saves passes over the rows. Below this size launches take the time, and above this
# rank arithmetic does, which most cards do faster in plain float32.
_FUSED_VALUES, _FUSED_RANK = 1 << 24, 128


def block_size(rows: Tensor) -> int:
    """How many rows stay in a CPU's cache through several operations, or keep a GPU busy."""
    values = 1 << 20 if rows.is_cpu else 1 << 27
    return max(256, 1 << (values // rows.shape[1:].numel()).bit_length())


def padded_length(count: int, most: int) -> int:
    """The next of eight lengths an octave. oneDNN takes half a millisecond to compile each one."""
    return min(count + -count % (1 << max(count.bit_length() - 4, 0)), most)


def shifted_blocks(rows: Tensor, shift: Tensor, size: int) -> Iterator[Tensor]:
    """rows − shift, `size` at a time in one buffer. Zero rows pad the last to a usual length."""
    shape = padded_length(len(rows), size), *shift.shape
    by_column = rows.ndim == 2 and rows.stride(0) == 1 < rows.stride(1)  # as from a data frame
    buffer = shift.new_empty(shape[::-1]).T if by_column else shift.new_empty(shape)
    for part in rows.split(size):
        block, own = buffer[: padded_length(count := len(part), size)], buffer[:count]
        torch.sub(part if part.dtype == own.dtype else own.copy_(part), shift, out=own)
        if count < len(block):
            block[count:].zero_()
        yield block


def centred_codes(rows: Tensor, mean: Tensor, basis: Tensor) -> Tensor:
    """(rows − mean)·basisᵀ, in the mean's type."""
    large = rows.numel() >= _FUSED_VALUES and len(basis) <= _FUSED_RANK and rows.stride(1) == 1
    if large and mean.dtype == torch.float32 and has_kernels(rows.device):
        from eigenstream.core.kernels.codes import fused_codes

        return fused_codes(rows, mean, basis)
    blocks = shifted_blocks(rows, mean, block_size(rows))
    return torch.cat([matmul(block, basis.T) for block in blocks])[: len(rows)]
