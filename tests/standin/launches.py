"""Triton's launches. They are checked as on a card, and then run in Triton's interpreter.

The two scan kernels run as torch code instead, since the interpreter cannot multiply bfloat16.
`tests/kernels/checks.py` tests the kernels themselves.
"""

import ctypes
import os
import shutil
import threading
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

from tests.standin import compilations, counts, devices, graphs, interpreter, races, streams
from tests.standin.tensor import on_host

_interpret = InterpretedFunction.run
_one_at_a_time = threading.Lock()  # the interpreter keeps its place in the grid in a global


def into_triton():
    interpreter.allow_runtime_bounds()
    InterpretedFunction.run = _launch


def _launch(function, *args, grid, warmup, **kwargs):
    name, device = function.fn.__name__, devices.resolve("cuda")
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        raise RuntimeError("Failed to find C compiler")  # Triton builds its launchers with one
    for argument in tree_leaves((args, kwargs)):
        if isinstance(argument, torch.Tensor) and argument.device != device:
            raise ValueError(f"{name} runs on {device}, but has a pointer to {argument.device}")
    kernel = _IN_TORCH.get(name) or partial(_interpret, function, grid=grid, warmup=False)
    args, kwargs = tree_map(on_host, (args, kwargs))
    compilations.note(function, device, args, kwargs)
    if warmup:
        return
    counts.note_launch(name)
    hosts = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]

    def contents(host):
        start, stop = races.span(host)
        return ctypes.string_at(start, stop - start)

    def step():
        """A kernel does not declare its outputs, so they are the tensors that it changes."""
        with _one_at_a_time, torch.autocast("cpu", enabled=False):
            before = [(host, contents(host)) for host in hosts]
            kernel(*args, **kwargs)
            changed = [host for host, old in before if contents(host) != old]
        races.queue(streams.current(device), hosts, changed)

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
