"""The workers of benchmarks.pooling. As a script it makes their pushes with the release's code."""

import pickle
import sys
from pathlib import Path

import numpy as np
import scipy.fft
import torch

WORKERS, ROWS, WIDTH, RANK = 16, 4096, 4096, 64


def batches(worker):
    """Rows like a language model's activations: variances fall as 1/i, after three huge ones.

    Each worker's variances differ by about a tenth, and its mean differs too.
    """
    chance = np.random.default_rng(worker)
    variances = np.exp(0.1 * chance.standard_normal(WIDTH)) / np.arange(1, WIDTH + 1)
    variances[:3] *= 100
    spread = np.sqrt(variances, dtype=np.float32)
    mean = 0.1 * chance.standard_normal(WIDTH, np.float32) * spread + 0.05
    for _ in range(ROWS // 1024):
        rows = chance.standard_normal((1024, WIDTH), np.float32) * spread + mean
        yield torch.from_numpy(scipy.fft.dct(rows, norm="ortho"))  # a quick rotation


def release_messages():
    """The request that opens a job of one stream, and each worker's push to it."""
    from eigenstream.core.fit import new_condenser
    from eigenstream.core.settings import SubspaceSettings
    from tests.messages import opening, pushing

    settings = SubspaceSettings(WIDTH, RANK)
    yield opening(settings=settings)
    for worker in range(WORKERS):
        condenser = new_condenser(settings, shuffled=False)
        for rows in batches(worker):
            condenser = condenser.extended(rows)
        yield pushing(condenser.summary())


if __name__ == "__main__":
    messages = [message.SerializeToString() for message in release_messages()]
    Path(sys.argv[1]).write_bytes(pickle.dumps(messages))
