"""A fit on four workers, of which one is stopped or made ten times slower.

A sleep stands for the work on each piece of rows and in each round, so that four workers run side
by side on any machine. Time runs from the first piece to the command's exit.
"""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import eigenstream as es
from benchmarks.timing import hardware, table
from tests import paced, truth
from tests.processes import finish, start, until

WORKERS, LEASE, ROWS = 4, 1.0, 12 * 4096
FITS = {  # the flags, the seconds that a step takes, and the steps before the fault
    "covariance": ("fit --rank 3 --method exact", 0.15, 12),
    "sketch, in two passes": ("fit --rank 3 --method sketch", 0.08, 12),
    "cross-entropy, in its rounds": (
        "fit-head --targets labels.npy --loss cross-entropy --ridge 1",
        0.02,
        500,
    ),
}


def seconds(folder, fit, fault):
    flags, step, before = FITS[fit]
    run = Path(tempfile.mkdtemp(dir=folder))
    (log := run / "steps").touch()
    command, *flags = [folder / flag if flag.endswith(".npy") else flag for flag in flags.split()]
    flags += ["--workers", WORKERS, "--lease", LEASE, "--out", run / "out"]
    pace = {"STEPS": str(log), "STEP_SECONDS": str(step), "OMP_NUM_THREADS": "1"}
    python = [sys.executable, "-m", "tests.paced"]
    process = start(command, folder / "rows.npy", *flags, command=python, **pace)
    until(lambda: paced.steps(log))
    began = time.monotonic()
    _, victim = until(lambda: paced.steps(log)[before:])[0]
    if fault == "stopped":
        os.kill(victim, signal.SIGSTOP)
    elif fault == "slowed":
        paced.slow_down(log, victim)
    finish(process).succeeded()
    taken = time.monotonic() - began
    assert es.load(run / "out")["data"].count == ROWS
    return taken


def main():
    print(hardware())
    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder, labels = Path(name), np.arange(ROWS) % 3
        np.save(folder / "rows.npy", truth.decaying_rows(ROWS, 40).numpy() + np.eye(40)[labels])
        np.save(folder / "labels.npy", labels)
        for fit in FITS:
            times = [seconds(folder, fit, fault) for fault in (None, "stopped", "slowed")]
            times.append(1.5 * times[0] + LEASE)
            lines.append((fit, *(f"{each:.1f} s" for each in times)))
    headings = ["fit", "usual", "one stopped", "one slowed", "1.5× and the lease"]
    table(f"{WORKERS} workers, with a lease of {LEASE:g} s", headings, lines)


if __name__ == "__main__":
    main()
