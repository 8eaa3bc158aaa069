"""The devices, and each thread's current one, which the guard holds so that C++ sees it too."""

import ctypes
import os
from types import SimpleNamespace

import torch

from tests.standin import GUARD

COUNT = 2  # as in guard.cpp
_MEMORY = 80 << 30, 40 << 30  # unequal, so that a test can tell which was asked
_IN_USE = 1 << 30
_guard = ctypes.PyDLL(os.environ[GUARD])


def current():
    return _guard.current_device()


def resolve(device):
    """A `torch.device`, in which a bare "cuda" has become the current one."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", current()) if bare else device


def resolve_cuda(device):
    """The same, for a device that must be one of the stand-in's."""
    if (device := resolve(device)).type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    if device.index >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


def properties(device=None):
    """`torch.cuda.get_device_properties`."""
    memory = _MEMORY[resolve_cuda("cuda" if device is None else device).index]
    return SimpleNamespace(
        name="stand-in", major=9, minor=0, multi_processor_count=132, total_memory=memory
    )


def free_and_total_memory(device=None):
    """`torch.cuda.mem_get_info`. Tensors take none of it."""
    total = properties(device).total_memory
    return total - _IN_USE, total


def select(device):
    """`torch.cuda.set_device`."""
    _guard.set_device(resolve_cuda(device).index)


class Selected:
    """`torch.cuda.device`."""

    def __init__(self, device):
        self._device = device

    def __enter__(self):
        self._before = current()
        if self._device not in (None, -1):
            select(self._device)

    def __exit__(self, *_):
        select(self._before)


def selected_for(tensor):
    """`torch.cuda.device_of`."""
    return Selected(tensor.device if tensor.is_cuda else None)
