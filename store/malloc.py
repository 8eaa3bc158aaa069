"""How glibc treats large blocks. It is for processes that eigenstream itself starts."""

import ctypes
import mmap
import os
import platform
from functools import cache
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_GLIBC = platform.libc_ver()[0] == "glibc"


def tune_malloc(budget: int = 8 << 30) -> None:
    """Reuse large blocks, in place of mapping and faulting each in anew.

    This triples the rate of large pushes. But what is kept for reuse is still resident, so under a
    small memory `budget` only smaller blocks are.
    """
    budget = min(max(budget, 32 << 20), 8 << 30)
    _set({_TRIM_THRESHOLD: budget // 32, _MMAP_THRESHOLD: budget // 256, _ARENA_MAX: 1})


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE if _GLIBC else 0


def trim_above(nbytes: int) -> None:
    """If more than this is resident, give back the free pages that lie between blocks in use."""
    if resident_bytes() > nbytes:
        _libc().malloc_trim(0)


def share_blas_buffers() -> None:
    """Or MKL keeps megabytes for each thread that has ever used it. Call this before any has."""
    os.environ.setdefault("MKL_DISABLE_FAST_MM", "1")


def unmap_large_blocks() -> None:
    """Give each back once it is freed, which costs little beside parsing text.

    A parser's small blocks would split those that were kept, and strand hundreds of megabytes.
    """
    _set({_MMAP_THRESHOLD: 8 << 20})


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _set(settings: dict[int, int]) -> None:
    if _GLIBC:
        for setting, value in settings.items():
            _libc().mallopt(setting, value)
