"""Triton's launches. They are checked as on a card, and then run in Triton's interpreter.

The two scan kernels run as torch code instead, since the interpreter cannot multiply bfloat16.
`tests/kernels/checks.py` tests the kernels themselves.
"""

import os
import shutil
import threading
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import GridExecutor

from tests.standin import counts, devices, graphs, interpreter
from tests.standin.tensor import on_host

_interpret = GridExecutor.__call__
_one_at_a_time = threading.Lock()  # the interpreter keeps its place in the grid in a global


def into_triton():
    interpreter.allow_runtime_bounds()
    GridExecutor.__call__ = _launch


def _launch(executor, *args, **kwargs):
    name, device = executor.fn.__name__, devices.resolve("cuda")
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        raise RuntimeError("Failed to find C compiler")  # Triton builds its launchers with one
    for argument in tree_leaves((args, kwargs)):
        if isinstance(argument, torch.Tensor) and argument.device != device:
            raise ValueError(f"{name} runs on {device}, but has a pointer to {argument.device}")
    counts.note_launch(name)
    kernel = _IN_TORCH.get(name) or partial(_interpret, executor)
    args, kwargs = tree_map(on_host, (args, kwargs))

    def step():
        with _one_at_a_time, torch.autocast("cpu", enabled=False):
            kernel(*args, **kwargs)

    step()
    graphs.record(step)


def _codes(rows, weights, shift, test_matrix, codes, energy, *_, **__):
    kept, shifted = weights > 0, rows.float() - shift
    flagged = shifted.square().sum(1).where(rows.isfinite().all(1), -2).where(kept, -1)
    products = shifted.to(test_matrix.dtype).float() @ test_matrix.float().T * weights[:, None]
    energy.copy_(flagged)
    codes.copy_(products.where(flagged[:, None] >= 0, 0))


def _cross(rows, energy, shift, codes, out, *_, **__):
    """All the rows go into the first of the partial sums."""
    shifted = (rows.float() - shift).where(energy[:, None] >= 0, 0)
    out.zero_()
    out[0, :-1] = codes.float().T @ shifted.to(codes.dtype).float()
    out[0, -1] = shifted.sum(0)


_IN_TORCH = {"codes_kernel": _codes, "cross_kernel": _cross}
