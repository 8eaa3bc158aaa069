"""Copies between the host and a CUDA device that wait for it as seldom as they can.

A plain copy either way blocks the host until the device has done all its queued work. The device
then idles until the host has queued more.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eigenstream.core.devices import mapped
from eigenstream.core.errors import InputError


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`. From the host to CUDA it does not wait."""
    if values.is_cpu and device.type == "cuda":
        staged = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        return staged.copy_(values).to(device, non_blocking=True)
    return values.to(device)


def numbers(values: Sequence[float], device: torch.device, repeats: Any = 1) -> Tensor:
    """Python's numbers in float64 on a device, each repeated so many times."""
    return to_device(torch.from_numpy(np.repeat(np.array(values, np.float64), repeats)), device)


class Reading:
    """A tensor, or the tuples and dataclasses around some on one device, on their way to the host.

    `get` waits only for the work that was queued before the reading began.
    """

    def __init__(self, value: Any) -> None:
        self._device: torch.device | None = None
        self._value = mapped(value, self._begin)
        self._arrived = Marker(self._device)

    def get(self) -> Any:
        self._arrived.wait_on_host()
        return self._value

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Reading, (self.get(),)

    def _begin(self, values: Tensor) -> Tensor:
        if not values.is_cuda:
            return values.cpu()
        self._device = values.device
        # torch pins the memory. To fill another layout it may go by pageable memory, and wait.
        return values.to("cpu", non_blocking=True, memory_format=torch.contiguous_format)


def to_host(value: Any) -> Any:
    """A `Reading` that is needed now: one wait, however many tensors there are."""
    return Reading(value).get()


class Marker:
    """A place in a device's current stream of work. Off CUDA there is nothing to wait for."""

    def __init__(self, device: torch.device | None) -> None:
        self._event, self._passed = None, False
        if device is not None and device.type == "cuda":
            self._stream = torch.cuda.current_stream(device)
            self._event = self._stream.record_event()

    def wait_on_host(self) -> None:
        if self._event and not self._passed:
            self._event.synchronize()
            self._passed = True

    def wait_on_device(self) -> None:
        """Have the current stream wait for this place."""
        if self._event:
            torch.cuda.current_stream(self._stream.device).wait_event(self._event)

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return Marker, (None,)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Run a block after this place, on a stream that is independent of the user's.

        The block's work is over when it ends, so the tensors that it read may then be freed.
        Those that it makes on the device belong to that stream: keep only copies on the host.
        """
        if not self._event:
            yield
            return
        stream = _side_stream(self._stream.device)
        stream.wait_event(self._event)
        # Alone, `stream` would end by selecting a new thread's card 0, and take memory there.
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            try:
                yield
            finally:
                stream.synchronize()


@contextmanager
def on_default_stream(device: torch.device | None) -> Iterator[None]:
    """Run a block in order with the current stream's work, but on the device's default stream.

    What it keeps from call to call then stays on one stream, whichever ones its callers are on.
    """
    if device is None or device.type != "cuda":
        yield
        return
    if torch.cuda.is_current_stream_capturing():
        raise InputError("a CUDA graph is being captured, and its replays would not be counted")
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    if current == default:
        yield
        return
    default.wait_stream(current)
    try:
        with torch.cuda.stream(default):
            yield
    finally:
        current.wait_stream(default)


@cache
def _side_stream(device: torch.device) -> Any:
    """Streams come from a small pool for each priority, and a user's are seldom of this one."""
    return torch.cuda.Stream(device, priority=-1)
