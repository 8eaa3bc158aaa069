"""What the stand-in has been asked to do, by kind and by the line of eigenstream that asked.

| Kind | One for each |
| --- | --- |
| `wait:CAUSE` | Time that the host would wait for a card. All but `wait:event` drain its stream. |
| `aside:CAUSE` | Such a wait on, or for, a stream that is not its device's default |
| `launch:KERNEL` | Triton launch, leaving out those of a replay |
| `compile:KERNEL` | Launch with a specialisation that is new to the process. `reset` keeps those. |
| `capture`, `replay` | Capture or replay of a graph |
| `linalg:NAME` | Factorisation or solve |
| `operator` | Operator that is not a view |

The counts are one process's. If $STANDIN_LAUNCHES names a file, each process also adds a line to it
for each launch: its process id and the kernel's name.
"""

import os
import sys
import threading
from collections import Counter
from pathlib import Path

LAUNCH_LOG = "STANDIN_LAUNCHES"
_PASSING_ON = {"_run", "_traced", "_replay"}  # these run the model's own code
_counts = Counter()
_lock = threading.Lock()


def total(kind):
    """The count of a kind, such as "wait:to_host", or of a family, such as "wait"."""
    return by_line(kind).total()


def by_line(kind):
    """The same count, for each "module:line"."""
    found = Counter()
    with _lock:
        for (name, line), count in _counts.items():
            if kind in (name, name.partition(":")[0]):
                found[line] += count
    return found


def reset():
    with _lock:
        _counts.clear()


def note(kind):
    line = _caller()
    with _lock:
        _counts[kind, line] += 1


def note_launch(kernel):
    note(f"launch:{kernel}")
    if log := os.environ.get(LAUNCH_LOG):
        with Path(log).open("a") as file:
            file.write(f"{os.getpid()} {kernel}\n")


def _caller():
    frame = sys._getframe()
    while frame := frame.f_back:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("eigenstream.") and function != "__torch_dispatch__":
            return "elsewhere" if function in _PASSING_ON else f"{module}:{frame.f_lineno}"
    return "elsewhere"
