"""The command line, made to read small pieces and push after each, so that faults can land.

Each piece adds a line to $PIECES, and takes at least $PIECE_SECONDS. With $CRASH_AFTER, rank 1
dies once that many pieces have been read, in torchrun's first attempt.
"""

import os
import time
from pathlib import Path

from eigenstream.launch import cli
from eigenstream.proto import service_pb2 as pb
from eigenstream.store.dataset import Dataset
from eigenstream.worker.tasks.shards import Shard

PIECE = 128
_pieces = Dataset.pieces


def place(shard, position):
    shard.uplink.mark(pb.Progress(position=position))
    if not (seconds := float(os.environ.get("PIECE_SECONDS", 0))):
        shard.uplink.flush()
    time.sleep(seconds)
    if log := os.environ.get("PIECES"):
        with Path(log).open("a") as file:
            print(shard.index, os.getpid(), file=file)
        doomed = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and os.environ["RANK"] == "1"
        if doomed and len(Path(log).read_text().splitlines()) > int(
            os.environ.get("CRASH_AFTER", 2**62)
        ):
            os._exit(9)


def slow_down():
    Dataset.pieces = lambda self, size, *args, **kwargs: _pieces(self, PIECE, *args, **kwargs)
    Shard.place = place


if __name__ in ("__main__", "__mp_main__"):  # the second is a local worker process
    slow_down()
if __name__ == "__main__":
    cli.main()
