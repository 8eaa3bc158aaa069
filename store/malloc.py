"""How glibc treats large blocks. It is for processes that eigenstream itself starts."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def tune_malloc(budget: int = 8 << 30) -> None:
    """Reuse large blocks, in place of mapping and faulting each in anew.

    This triples the rate of large pushes. But what is kept for reuse is still resident, so under a
    small memory `budget` only smaller blocks are.
    """
    budget = min(max(budget, 32 << 20), 8 << 30)
    _set({_TRIM_THRESHOLD: budget // 32, _MMAP_THRESHOLD: budget // 256, _ARENA_MAX: 1})


def unmap_large_blocks() -> None:
    """Give each back once it is freed, which costs little beside parsing text.

    A parser's small blocks would split those that were kept, and strand hundreds of megabytes.
    """
    _set({_MMAP_THRESHOLD: 8 << 20})


def _set(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)
