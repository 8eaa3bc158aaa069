"""Triton's launches. They are checked as on a card, and then run in Triton's interpreter.

Those in `twins.py` run as torch code instead.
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
from tests.standin.twins import IN_TORCH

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
    kernel = IN_TORCH.get(name) or partial(_interpret, function, grid=grid, warmup=False)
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
