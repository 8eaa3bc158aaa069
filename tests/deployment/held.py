"""The command line, made to read small pieces, and slowly for as long as the file $HOLD exists.

Each piece touches $SIGN.
"""

import os
import time
from pathlib import Path

from eigenstream.launch import cli
from eigenstream.store.dataset import Dataset

_pieces = Dataset.pieces


def pieces(self, size, *args, **kwargs):
    for piece in _pieces(self, 32, *args, **kwargs):
        Path(os.environ["SIGN"]).touch()
        time.sleep(0.5 * Path(os.environ["HOLD"]).exists())
        yield piece


if __name__ == "__main__":
    Dataset.pieces = pieces
    cli.main()
