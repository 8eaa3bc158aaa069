"""Each thread's current device. The guard holds it, so that torch's C++ sees the same one."""

import ctypes
import os

import torch

from tests.standin import GUARD

COUNT = 2  # as in guard.cpp
_guard = ctypes.PyDLL(os.environ[GUARD])


def current():
    return _guard.current_device()


def resolve(device):
    """A `torch.device`, in which a bare "cuda" has become the current one."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", current()) if bare else device


def select(device):
    """`torch.cuda.set_device`."""
    if (device := resolve(device)).type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    _guard.set_device(device.index)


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
