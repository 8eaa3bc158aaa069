"""Interleaved timing with peak memory, and how results are printed and kept."""

import ctypes
import gc
import json
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

RESULTS = Path(__file__).parent.parent / "build" / "results"
FIGURES = Path(__file__).parent.parent / "docs" / "figures"


@dataclass
class Timing:
    runs: list[float] = field(default_factory=list)
    peak: int = 0  # bytes above what the process held before
    value: object = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.runs)


def _memory(key: str) -> int:
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, budget: float = 8.0
) -> dict[str, Timing]:
    """Run each in turn, `rounds` times or until it has used `budget` seconds.

    The first run measures memory from a trimmed heap, and is timed only if it used the budget up.
    """
    timings, spent = {name: Timing() for name in contenders}, dict.fromkeys(contenders, 0.0)
    for number in range(rounds + 1):
        for name, call in contenders.items():
            if spent[name] > budget:
                continue
            timing = timings[name]
            if not number:
                gc.collect()
                ctypes.CDLL(None).malloc_trim(0)
                Path("/proc/self/clear_refs").write_text("5")
                before = _memory("VmRSS")
            time.sleep(0.15)  # lets the last contender's threads stop spinning
            began = time.perf_counter()
            timing.value = call()
            spent[name] += (seconds := time.perf_counter() - began)
            if not number:
                timing.peak = _memory("VmHWM") - before
            if number or seconds > budget:
                timing.runs.append(seconds)
    return timings


def hardware() -> str:
    from threadpoolctl import threadpool_info

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    blas = {
        f"{p.get('architecture')}×{p['num_threads']}"
        for p in threadpool_info()
        if p["user_api"] == "blas"
    }
    return (
        f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}; torch {torch.__version__}, "
        f"NumPy {np.__version__}, OpenBLAS kernels {', '.join(sorted(blas))}"
    )


def table(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Markdown, as the docs hold it."""
    lines = [headings, ["---"] * len(headings), *rows]
    print(
        f"\n{title}\n",
        *("| " + " | ".join(map(str, line)) + " |" for line in lines),
        sep="\n",
        flush=True,
    )


def keep(name: str, results: object) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(results, indent=1))


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * factor:.3g} {unit}"
