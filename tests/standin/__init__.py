"""A stand-in for two CUDA devices, so that the CUDA route runs on a machine that has none.

    python -m tests.standin -m pytest tests/cuda
    python -m tests.standin -m eigenstream fit rows.npy --rank 8 --out basis.safetensors

Its tensors say that they are on `cuda:0` or `cuda:1`, and keep their numbers on the host. Like a
card, it refuses mixed devices, `.numpy()`, a wait during a graph's capture and a Triton launch with
no C compiler, and it rounds products to TF32 when asked. It also refuses a race between streams,
and a non-blocking copy to the host holds wrong numbers until the host has waited for it. It holds
in every thread and subprocess.

It has no NCCL, and says nothing about speed. It does not notice a tensor that is freed while
another stream uses it, or pinned memory that the host overwrites while a device reads it.

| File | Job |
| --- | --- |
| `build.py` | Compiles `guard.cpp`, and gives the environment for a process on the stand-in |
| `startup/` | Installs it in each Python process that has that environment |
| `install.py` | Replaces the parts of torch that would ask a driver |
| `devices.py` | The devices, and the current one |
| `tensor.py` | The tensor, and how its operators run |
| `waits.py` | Which operators wait |
| `copies.py` | Copies to, from and between devices |
| `streams.py` | Streams, events, and what the host has waited for |
| `races.py` | The check of each tensor's use by several streams |
| `generators.py` | Seeded random numbers |
| `solvers.py` | Their loading, which only one thread may do |
| `tf32.py` | Rounding of float32 products |
| `graphs.py` | Capture and replay |
| `launches.py` | Triton's launches |
| `twins.py` | torch code in place of the slowest kernels |
| `compilations.py` | Which launches would compile |
| `interpreter.py` | A repair to Triton's interpreter, which is of use without the stand-in too |
| `counts.py` | Counts of waits, captures and launches, for tests |
"""

import os

GUARD = "STANDIN_GUARD"  # the variable that names the compiled guard.cpp


def active():
    """Whether this process runs on the stand-in."""
    return GUARD in os.environ
