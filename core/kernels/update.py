"""The server's update in float32: age-weighted sum, step, Gram matrix, inverse root and polar.

Nothing here waits for the device, so all but the first of those replay as one CUDA graph.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eigenstream.core.kernels.tiles import load_tile, store_tile
from eigenstream.core.linalg.polar import FLOOR

TILE = 64  # a 128×128 Newton-Schulz in one block needs more shared memory than an H100 has
LAUNCH = {"num_warps": 8, "num_stages": 1}
_SPAN = 256  # columns for each program of a Gram matrix, so that a wide one fills the card
_ITERATIONS = 32  # each multiplies a small eigenvalue by 2.25, which is ample to reach the floor
_LAST_ITERATIONS = 16  # with no floor, few enough that a rounding-sized eigenvalue stays finite
_capturing = threading.Lock()  # a capture begins by waiting for the device, which would end another


@triton.jit
def weighted_sum_kernel(
    terms_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """out = Σ weightᵢ·termᵢ."""
    place = tl.program_id(0) * TILE * TILE + tl.arange(0, TILE * TILE)
    total = tl.zeros((TILE * TILE,), tl.float32)
    for index in range(count):
        term = tl.load(terms_ptr + place, mask=place < size, other=0)
        total += tl.load(weights_ptr + index) * term
        terms_ptr += size
    tl.store(out_ptr + place, total, mask=place < size)


@triton.jit
def gram_kernel(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """left·rightᵀ over one span of columns."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    other = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, span, TILE // 2):
        column = tl.program_id(2) * span + start + tl.arange(0, TILE // 2)
        left = load_tile(left_ptr, row, column, rank, width)
        right = load_tile(right_ptr, other, column, rank, width)
        total = tl.dot(left, tl.trans(right), total, input_precision="tf32x3")
    store_tile(out_ptr + tl.program_id(2) * rank * rank, row, other, rank, rank, total)


@triton.jit
def _product(left_ptr: tl.tensor, right_ptr: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, TILE, TILE // 4):
        inner = start + tl.arange(0, TILE // 4)
        left = tl.load(left_ptr + index[:, None] * TILE + inner[None, :])
        right = tl.load(right_ptr + inner[:, None] * TILE + index[None, :])
        total = tl.dot(left, right, total, input_precision="tf32x3")
    return total


@triton.jit
def inverse_root_kernel(
    gram_ptr: tl.tensor,
    work_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rank: tl.tensor,
    floor: tl.tensor,
    iterations: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """(gram + floor·trace·I)^(−1/2) by coupled Newton-Schulz (Higham, 1997), until it settles.

    Its three matrices live in `work`, where they stay in cache: in registers they would spill.
    """
    index = tl.arange(0, TILE)
    diagonal = index[:, None] == index[None, :]
    square = index[:, None] * TILE + index[None, :]
    root_ptr, inverse_ptr, step_ptr = work_ptr, work_ptr + TILE * TILE, work_ptr + 2 * TILE * TILE
    gram = load_tile(gram_ptr, index, index, rank, rank)
    lift = floor * tl.sum(tl.where(diagonal, gram, 0)) + 1e-30
    gram = (gram + tl.trans(gram)) * 0.5 + tl.where(diagonal, lift, 0)
    bound = tl.max(tl.sum(tl.abs(gram), 1))
    eye = tl.where(diagonal, 1.0, 0.0)
    tl.store(root_ptr + square, tl.where((index < rank)[:, None], gram / bound, eye))
    tl.store(inverse_ptr + square, eye)
    error = 1.0
    while (iterations > 0) & (error > 1e-4):  # the step that follows squares the error
        tl.debug_barrier()
        gap = tl.where(diagonal, 1.0, 0.0) - _product(inverse_ptr, root_ptr, TILE)
        error = tl.max(tl.abs(gap))
        tl.store(step_ptr + square, 0.5 * gap)
        tl.debug_barrier()
        root = tl.load(root_ptr + square) + _product(root_ptr, step_ptr, TILE)
        inverse = tl.load(inverse_ptr + square) + _product(step_ptr, inverse_ptr, TILE)
        tl.debug_barrier()
        tl.store(root_ptr + square, root)
        tl.store(inverse_ptr + square, inverse)
        iterations -= 1
    tl.debug_barrier()
    store_tile(out_ptr, index, index, rank, rank, tl.load(inverse_ptr + square) / tl.sqrt_rn(bound))


@triton.jit
def apply_kernel(
    base_ptr: tl.tensor,
    small_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    keep: tl.tensor,
    add: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """out = keep·base + add·small·rows, for a k×k matrix `small`."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, rank, TILE // 2):
        inner = start + tl.arange(0, TILE // 2)
        small = load_tile(small_ptr, row, inner, rank, rank)
        rows = load_tile(rows_ptr, inner, column, rank, width)
        total = tl.dot(small, rows, total, input_precision="tf32x3")
    total = keep * load_tile(base_ptr, row, column, rank, width) + add * total
    store_tile(out_ptr, row, column, rank, width, total)


def weighted_sum(terms: Tensor, weights: Tensor) -> Tensor:
    out = torch.empty_like(terms[0])
    grid = (triton.cdiv(out.numel(), TILE * TILE),)
    weighted_sum_kernel[grid](terms, weights, out, len(terms), out.numel(), TILE, **LAUNCH)
    return out


def gram(left: Tensor, right: Tensor) -> Tensor:
    rank, width = left.shape
    tiles = triton.cdiv(rank, TILE)
    span = _SPAN * tiles
    out = left.new_empty(triton.cdiv(width, span), rank, rank)
    gram_kernel[tiles, tiles, len(out)](left, right, out, rank, width, span, TILE, **LAUNCH)
    return out.sum(0)


def apply(base: Tensor, small: Tensor, rows: Tensor, keep: float, add: float) -> Tensor:
    out = torch.empty_like(rows)
    grid = triton.cdiv(len(rows), TILE), triton.cdiv(rows.shape[1], TILE)
    apply_kernel[grid](base, small, rows, out, *rows.shape, keep, add, TILE, **LAUNCH)
    return out


def inverse_root(matrix: Tensor, floor: float, iterations: int) -> Tensor:
    if len(matrix) <= TILE:
        out, work = torch.empty_like(matrix), matrix.new_empty(3, TILE, TILE)
        inverse_root_kernel[(1,)](matrix, work, out, len(matrix), floor, iterations, TILE, **LAUNCH)
        return out
    # The same iteration in tiles, for a fixed count, since stopping early would need the host.
    eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    matrix = (matrix + matrix.T) / 2 + eye * (floor * matrix.trace() + 1e-30)
    bound = matrix.abs().sum(1).max()
    root, inverse = (matrix / bound).contiguous(), eye
    for _ in range(iterations):
        gap = apply(eye, inverse, root, 1.0, -1.0)
        root, inverse = apply(root, root, gap, 1.0, 0.5), apply(inverse, gap, inverse, 1.0, 0.5)
    return inverse * bound.rsqrt()


def polar(rows: Tensor) -> Tensor:
    """Two passes: a floored one makes the rows well conditioned, and keeps their polar factor."""
    for floor, iterations in ((FLOOR[torch.float32], _ITERATIONS), (0.0, _LAST_ITERATIONS)):
        rows = apply(rows, inverse_root(gram(rows, rows), floor, iterations), rows, 0.0, 1.0)
    return rows


def summary_update(basis: Tensor, image: Tensor, gain: float) -> Tensor:
    """`core.linalg.polar.summary_step`."""
    codes = gram(image, basis)
    root = inverse_root(codes, FLOOR[torch.float32], _ITERATIONS)
    outward = apply(image, codes, basis, 1.0, -1.0)
    return polar(apply(basis, root, apply(outward, root, outward, 0.0, 1.0), 1.0, gain))


class Replay:
    """Calls a function of float32 tensors, whose shapes never change, through one CUDA graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Any:
        if not inputs[0].is_cuda:  # Triton's interpreter
            return self._function(*(x.float().contiguous() for x in inputs))
        if self._graph is None or self._inputs[0].device != inputs[0].device:
            self._inputs = [x.new_zeros(x.shape, dtype=torch.float32) for x in inputs]
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(inputs[0].device)
            self._function(*self._inputs)  # compiles the kernels, which a capture cannot
            capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
            with _capturing, capture:
                self._outputs = self._function(*self._inputs)
            self._graph = graph
        for static, fresh in zip(self._inputs, inputs, strict=True):
            static.copy_(fresh)
        self._graph.replay()
        return self._outputs


class FusedUpdate:
    """One stream's updates. Weights are divided by the total variance, to stay within float32.

    The sum over workers stays outside the graph, so one capture serves any number of them.
    """

    def __init__(self, step: float) -> None:
        self._step = step
        self._summary, self._polar = Replay(partial(summary_update, gain=step)), Replay(polar)

    def summary_step(self, basis: Tensor, image: Tensor) -> Tensor:
        """The new basis, given WA over the total variance. The next call overwrites it."""
        with torch.cuda.device_of(basis):
            turned: Tensor = self._summary(basis, image)
        return turned

    def plain_step(
        self, basis: Tensor, gradients: Sequence[tuple[float, Tensor]], variance: float
    ) -> Tensor:
        """polar(W − η·Σ share·gradient)."""
        terms = torch.stack([basis.float(), *(gradient for _, gradient in gradients)])
        weights = [1.0, *(-self._step * share for share, _ in gradients)]
        scale = max(1.0, self._step * variance)
        with torch.cuda.device_of(basis):
            total = weighted_sum(terms, terms.new_tensor([weight / scale for weight in weights]))
            turned: Tensor = self._polar(total)
        return turned
