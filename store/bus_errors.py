"""Naming a mapped file that is cut short, where the process would die of SIGBUS with no word.

Python's own handlers cannot do that. They wait for the faulting instruction to end, and it never
does. This one runs at once, on the thread that was reading the map, and so within no allocator.
"""

import ctypes
import multiprocessing
import os
import signal
import threading
from pathlib import Path

from eigenstream.store.locations import Stamp, cut_short, fresh_stamps, stamp

_signal = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("signal", ctypes.CDLL(None))
)
_mapped: dict[Path, Stamp] = {}
_speaking = threading.Lock()  # several threads may fault together


def watch(path: Path) -> None:
    """Call before mapping a file on a disk. A worker's parent names the file for it."""
    if multiprocessing.parent_process() is None:
        _mapped[path] = stamp(path)
        _signal(signal.SIGBUS, _handler)


def _on_fault(number: int) -> None:
    _speaking.acquire()
    for path, was in reversed(list(_mapped.items())):
        if fresh_stamps([path]) != [was]:
            os.write(2, os.fsencode(f"error: {cut_short(path)}\n"))
            os._exit(1)
    _signal(number, int(signal.SIG_DFL))
    signal.raise_signal(number)


_handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_fault)
