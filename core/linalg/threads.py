"""Running NumPy's BLAS beside torch, with torch's number of threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Job = TypeVar("Job")
Done = TypeVar("Done")
# Multiply-adds from which threads of our own repay the milliseconds that torch's go on spinning.
THREADED = {torch.float32: 1 << 33, torch.float64: 1 << 29}
_libraries = cache(ThreadpoolController)
_limiting = threading.Lock()  # a limit is the whole process's, so two must not overlap


@contextmanager
def blas_threads(count: int, *, rescan: bool = False) -> Iterator[None]:
    """Give BLAS this many threads. `rescan` finds the libraries that were loaded lately."""
    if rescan:
        _libraries.cache_clear()
    with _limiting, _libraries().limit(limits=count, user_api="blas"):
        yield


def side_by_side(work: Callable[[Job], Done], jobs: Sequence[Job]) -> list[Done]:
    """Give each job one thread, or a lone job all of them.

    BLAS's own threads spin for about 0.1 s after a product, and slow whatever torch does next.
    """
    if len(jobs) == 1:
        with blas_threads(torch.get_num_threads()):
            return [work(jobs[0])]
    with blas_threads(1), ThreadPoolExecutor(len(jobs), initializer=_keep_to_this_thread) as pool:
        return list(pool.map(work, jobs))


def _keep_to_this_thread() -> None:
    """Unlike torch's setting, OpenMP's holds for one thread. Torch sets it when first asked."""
    torch.get_num_threads()
    _libraries().limit(limits=1, user_api="openmp")
