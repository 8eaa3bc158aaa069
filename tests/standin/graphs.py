"""CUDA graphs. A capture lists its thread's steps, and a replay runs them on the same tensors."""

import threading
from contextlib import contextmanager

from tests.standin import counts

_thread = threading.local()


class Graph:
    """`torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.steps = []

    def replay(self):
        counts.note("replay")
        for step in self.steps:
            step()


@contextmanager
def capture(graph, *_, **__):
    """`torch.cuda.graph`, which begins by waiting for the device."""
    wait("capture")
    counts.note("capture")
    _thread.graph = graph
    try:
        yield
    finally:
        _thread.graph = None


def capturing():
    return getattr(_thread, "graph", None) is not None


def record(step):
    """Add a function to the graph that this thread is capturing, if there is one."""
    if capturing():
        _thread.graph.steps.append(step)


def wait(cause):
    """Count a wait for the device, or refuse it during a capture."""
    if capturing():
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
    counts.note(f"wait:{cause}")
