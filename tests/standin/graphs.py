"""CUDA graphs. A capture lists its thread's steps, and a replay runs them on the same tensors."""

from contextlib import contextmanager

import torch

from tests.standin import counts, streams


class Graph:
    """`torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.steps = []

    def replay(self):
        counts.note("replay")
        with torch.inference_mode():  # a replay writes to memory, whatever kind of tensor holds it
            for step in self.steps:
                step()


@contextmanager
def capture(graph, *_, **__):
    """`torch.cuda.graph`, which begins by waiting for the device."""
    streams.synchronize(cause="capture")
    counts.note("capture")
    streams.thread.graph = graph
    try:
        yield
    finally:
        streams.thread.graph = None
    streams.current().finish()  # on a card, a capture queues nothing


def capturing():
    return streams.thread.graph is not None


def record(step):
    """Add a function to the graph that this thread is capturing, if there is one."""
    if capturing():
        streams.thread.graph.steps.append(step)
