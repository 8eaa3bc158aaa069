"""Running NumPy's BLAS beside torch. It has AVX-512 in float64, and one-triangle products."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

# Multiply-adds from which threads of our own repay the milliseconds that torch's go on spinning.
THREADED = {torch.float32: 1 << 31, torch.float64: 1 << 29}
_libraries = cache(ThreadpoolController)
_limiting = threading.Lock()  # a limit is the whole process's, so two must not overlap


def repays_threads(rows: Tensor, outputs: int, dtype: torch.dtype) -> bool:
    return rows.is_cpu and rows.numel() * outputs >= THREADED[dtype]


def side_by_side[Job, Done](work: Callable[[Job], Done], jobs: Sequence[Job]) -> list[Done]:
    """Run each job on a thread, with its share of torch's number of threads for BLAS.

    Left alone, BLAS's threads and torch's spin against each other, and take twice as long.
    """
    each = max(torch.get_num_threads() // len(jobs), 1)
    with (
        _limiting,
        _libraries().limit(limits=each, user_api="blas"),
        ThreadPoolExecutor(len(jobs), initializer=_keep_to_this_thread) as pool,
    ):
        return list(pool.map(work, jobs))


def _keep_to_this_thread() -> None:
    """Unlike torch's setting, OpenMP's holds for one thread. Torch sets it when first asked."""
    torch.get_num_threads()
    _libraries().limit(limits=1, user_api="openmp")
