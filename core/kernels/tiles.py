"""Reading and writing a tile of a row-major matrix, whose edges the tile may cross."""

import triton
import triton.language as tl


@triton.jit
def load_tile(
    ptr: tl.tensor, row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    places, inside = _places(ptr, row, column, height, width)
    return tl.load(places, mask=inside, other=0)


@triton.jit
def store_tile(
    ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    values: tl.tensor,
) -> None:
    places, inside = _places(ptr, row, column, height, width)
    tl.store(places, values, mask=inside)


@triton.jit
def _places(
    ptr: tl.tensor, row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    inside = (row < height)[:, None] & (column < width)[None, :]
    return ptr + row[:, None] * width + column[None, :], inside
