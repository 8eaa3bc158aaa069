"""The command line, with a sleep for each piece of rows and each round in place of its work.

Each takes $STEP_SECONDS, and adds its kind and its process to the file $STEPS. A process whose id
names a file beside that one takes ten times as long.
"""

import os
import time
from pathlib import Path

from eigenstream.core.heads.softmax.trials import Examiner
from eigenstream.launch import cli
from eigenstream.store.dataset import Dataset

PIECE = 256
_pieces, _report = Dataset.pieces, Examiner.report


def steps(log):
    """The kind and the process of each step so far."""
    whole = log.read_text().split("\n")[:-1]  # another process may be writing the last
    return [(kind, int(pid)) for kind, pid in map(str.split, whole)]


def slow_down(log, pid):
    log.with_name(str(pid)).touch()


def _step(kind):
    log = Path(os.environ["STEPS"])
    slow = log.with_name(str(os.getpid())).exists()
    time.sleep(float(os.environ["STEP_SECONDS"]) * (10 if slow else 1))
    with log.open("a") as file:
        file.write(f"{kind} {os.getpid()}\n")


def pieces(dataset, _, *args, **kwargs):
    for piece in _pieces(dataset, PIECE, *args, **kwargs):
        _step("piece")
        yield piece


def report(examiner, trial):
    _step("round")
    return _report(examiner, trial)


if __name__ in ("__main__", "__mp_main__"):  # the second is a local worker process
    Dataset.pieces, Examiner.report = pieces, report
if __name__ == "__main__":
    cli.main()
