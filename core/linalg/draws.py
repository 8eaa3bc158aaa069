"""Seeded random numbers, made on their own device. They leave torch's global state alone."""

import torch
from torch import Tensor

from eigenstream.core.devices import CPU


def noise(shape: tuple[int, ...], seed: int, device: torch.device = CPU) -> Tensor:
    """Standard Gaussian numbers, in float32."""
    return torch.randn(shape, generator=_seeded(seed, device), dtype=torch.float32, device=device)


def integers(shape: tuple[int, ...], below: int, seed: int, device: torch.device) -> Tensor:
    return torch.randint(below, shape, generator=_seeded(seed, device), device=device)


def _seeded(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed % 2**63)
