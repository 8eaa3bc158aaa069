"""What a device can do, and how values that hold tensors get to one."""

import logging
import os
import shutil
import sysconfig
import threading
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")
_FIRST_SOLVE = threading.Lock()


def mapped(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """A function of a tensor, or of each one in some tuples and dataclasses. All else stays."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        return tuple(mapped(part, function) for part in value)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {name: mapped(part, function) for name, part in vars(value).items()}
        return replace(value, **parts)
    return value


def moved(value: Any, device: torch.device) -> Any:
    return mapped(value, lambda tensor: tensor.to(device))


def bytes_in(value: object) -> int:
    """The size of a tensor, or of those within some tuples and dataclasses."""
    if is_dataclass(value):
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        return sum(map(bytes_in, value))
    return value.nbytes if isinstance(value, Tensor) else 0


@cache
def load_solvers(device: torch.device) -> None:
    """Call it before any thread of ours works on a device.

    torch loads CUDA's solvers at their first use, and fails if two threads get there together.
    """
    if device.type == "cuda":
        with _FIRST_SOLVE:
            torch.linalg.cholesky_ex(torch.ones(1, 1, dtype=torch.float64, device=device))


@cache
def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


@cache
def has_kernels(device: torch.device) -> bool:
    """Whether the Triton kernels serve this device: NVIDIA's, from Ampere on, where Triton runs."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and _triton_runs()


def fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware."""
    return cpu_has("avx512_bf16") if device.type == "cpu" else has_kernels(device)


@cache
def _triton_runs() -> bool:
    """Triton builds a Python extension in C before its first launch."""
    if not find_spec("triton"):
        return False
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        return True
    logging.getLogger("eigenstream").warning(
        "Triton needs a C compiler and Python's headers, so slower torch code stands in for it"
    )
    return False
