"""Puts the stand-in into torch, for the whole process, so that a server's threads see it too."""

import warnings
from functools import partial, wraps

import torch
from torch.utils._device import _device_constructors

from tests.standin import devices, graphs, streams, tensor

_aten = torch.ops.aten
# Every other way to make a tensor on a device goes through one of these.
_FACTORIES = _aten.empty.memory_format, _aten.empty_strided.default
_FACTORIES += _aten.arange.start_out, _aten.eye.m_out
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does

_CUDA_FUNCTIONS = {
    "_lazy_init": lambda: None,
    "empty_cache": lambda: None,
    "synchronize": streams.synchronize,
    "is_available": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: True,
    "get_device_capability": lambda device=None: (9, 0),
    "get_device_name": lambda device=None: "stand-in",
    "get_device_properties": devices.properties,
    "mem_get_info": devices.free_and_total_memory,
    "device_count": lambda: devices.COUNT,
    "current_device": devices.current,
    "set_device": devices.select,
    "device": devices.Selected,
    "device_of": devices.selected_for,
    "Stream": streams.Stream,
    "Event": streams.Event,
    "default_stream": streams.default,
    "current_stream": streams.current,
    "set_stream": streams.select,
    "stream": streams.selected,
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capture,
    "is_current_stream_capturing": graphs.capturing,
}


def into_torch():
    vars(torch.cuda).update(_CUDA_FUNCTIONS)
    with warnings.catch_warnings(action="ignore"):  # a CUDA build has kernels for these already
        for factory in _FACTORIES:
            _library.impl(factory, partial(tensor.run, factory), "CUDA")
    _device_constructors()  # cached, so that `with torch.device(…)` knows the real two as well
    torch.tensor, torch.as_tensor = map(_by_way_of_the_host, (torch.tensor, torch.as_tensor))
    torch.__future__.set_swap_module_params_on_conversion(True)  # `.cuda()` changes their class
    torch.autograd.set_multithreading_enabled(False)
    for fused in ("cudnn", "flash", "mem_efficient"):  # these ask a driver what it can do
        getattr(torch.backends.cuda, f"enable_{fused}_sdp")(False)


def _by_way_of_the_host(make):
    """For the functions that build their result with Python's dispatch switched off."""

    @wraps(make)
    def made(data, *args, device=None, requires_grad=False, **kwargs):
        out = make(data, *args, **kwargs)
        out = out if device is None else out.to(device)
        return out.requires_grad_() if requires_grad else out

    return made
