"""The `demo` command, on the handwritten digits that scikit-learn ships."""

import signal
import tempfile
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from sklearn.datasets import load_digits

from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.correction import MemoryCorrection
from eigenstream.launch.cluster import run
from eigenstream.launch.console import say
from eigenstream.launch.fitting import plan_rows
from eigenstream.launch.options import Launch
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.tables import table
from eigenstream.proto.access import Access
from eigenstream.store.results import ROWS_STREAM, load
from eigenstream.tap import attach

RANK = 16


def digit_rows() -> tuple[NDArray[Any], NDArray[Any]]:
    """The UCI handwritten digits, by Alpaydin and Kaynak, at all 81 places on a 16×16 canvas."""
    digits = load_digits()
    canvas = np.zeros((9, 9, len(digits.target), 16, 16), np.float32)
    for top, left in np.ndindex(9, 9):
        canvas[top, left, :, top : top + 8, left : left + 8] = digits.images / 16
    return canvas.reshape(-1, 256), np.tile(digits.target, 81)


def run_demo(workers: int) -> None:
    rows, _ = digit_rows()
    say(
        f"Sketching {len(rows):,} images of handwritten digits, with a server and {workers} workers"
    )
    with tempfile.TemporaryDirectory() as name:
        path, out = Path(name, "digits.npy"), Path(name, "digits.safetensors")
        np.save(path, rows)
        plan = plan_rows([str(path)], RowFlags(), SubspaceOptions(RANK, method="sketch"), out)
        run(plan, Launch(workers), Access())
        subspace = load(out).subspace(ROWS_STREAM)
    covariance = np.cov(rows.T, dtype=np.float64)
    exact, total = np.linalg.eigvalsh(covariance)[::-1][:RANK], np.trace(covariance)
    basis = subspace.components.double().numpy()
    kept, ours = np.trace(basis @ covariance @ basis.T), subspace.explained_variance
    lines = [
        (f"variance {i + 1}", f"{ours[i]:.6f}", f"{exact[i]:.6f}") for i in (0, 1, 7, RANK - 1)
    ]
    lines.append(("variance kept", f"{kept / total:.4%}", f"{exact.sum() / total:.4%}"))
    Console().print(table(["", "eigenstream", "exact float64 PCA"], lines))
    print(f"excess residual: {(total - kept) / (total - exact.sum()) - 1:.1e}")


def feed_server(address: str) -> None:
    """Keep two subspaces and a head learning, at a gentle pace, until SIGTERM or Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows, labels = map(torch.from_numpy, digit_rows())
    centred = range(40 * len(rows) // 81, 41 * len(rows) // 81)  # a linear head needs them in place
    # Two streams, so that each of two servers has one.
    model = torch.nn.Sequential(OrderedDict(pixels=torch.nn.Identity(), squashed=torch.nn.Tanh()))
    head = torch.nn.Linear(256, 10)
    shared: dict[str, Any] = {"server": address, "half_life": 50_000}
    subspace_job, head_job = "digits-subspaces", "digits-head"
    say(f"Feeding the jobs {subspace_job} and {head_job} at {address}")
    with (
        attach(model, ["pixels", "squashed"], RANK, job=subspace_job, **shared),
        MemoryCorrection(head, job=head_job, **shared) as correction,
        suppress(KeyboardInterrupt),
    ):
        while True:
            model(rows[torch.randint(len(rows), (256,))])
            batch = torch.randint(centred.start, centred.stop, (64,))
            head(rows[batch])
            correction.step(labels[batch])
            time.sleep(0.1)
