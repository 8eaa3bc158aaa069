"""Accuracy on real rows, through the command line and `partial_fit`; and a worker's memory."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import eigenstream as es
from benchmarks import data
from benchmarks.timing import table


def fit_command(path, rank, workers):
    flags = [
        "--rank",
        rank,
        "--method",
        "sketch",
        "--workers",
        workers,
        "--out",
        path.with_suffix(".out"),
    ]
    return [sys.executable, "-m", "eigenstream", "fit", *map(str, [path, *flags])]


def accuracy(name, rows, rank, path):
    covariance = data.covariance(rows)
    spectrum, excesses, errors, defects = np.linalg.eigvalsh(covariance), [], [], []
    for order in (np.random.default_rng(0).permutation(len(rows)), slice(None)):
        np.save(path, rows[order])
        subprocess.run(fit_command(path, rank, 4), check=True, capture_output=True)
        found = es.load(path.with_suffix(".out"))["data"]
        basis = found.components.double().numpy()
        excesses.append(data.excess_residual(basis, covariance, spectrum))
        errors.append(
            abs(found.explained_variance.numpy() / np.diag(basis @ covariance @ basis.T) - 1).max()
        )
        defects.append(np.linalg.norm(basis @ basis.T - np.eye(rank)))
    stream = es.PCA(rank, method="sketch")
    for start in range(0, len(rows), 1024):
        stream.partial_fit(rows[start : start + 1024])
    excesses.append(data.excess_residual(stream.components_, covariance, spectrum))
    return (
        f"{name}, k={rank}",
        *(f"{e:.5f}" for e in excesses),
        f"{max(errors):.0e}",
        f"{max(defects):.0e}",
    )


def worker_memory(rows, path):
    """The most private memory that the one worker process held."""
    np.save(path, rows)
    command, peak = psutil.Popen(fit_command(path, 32, 1), stderr=subprocess.DEVNULL), 0
    while command.poll() is None:
        with suppress(psutil.Error):
            for worker in (w for server in command.children() for w in server.children()):
                peak = max(peak, worker.memory_full_info().uss)
        time.sleep(0.01)
    assert command.returncode == 0
    return f"{len(rows):,}×{rows.shape[1]}", f"{peak / 1e6:.0f} MB"


def main():
    pixels, labels = data.images()
    sets = [
        ("Fashion-MNIST", lambda: pixels[labels.argsort(kind="stable")], 32),
        ("GPT-2, d=768", lambda: data.gpt2(768), 64),
        ("GPT-2, d=3072", lambda: data.gpt2(3072), 64),
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.npy")
        headings = [
            "rows",
            "shuffled",
            "sorted",
            "`partial_fit`, sorted",
            "variance error",
            "defect",
        ]
        table(
            "Excess residual", headings, [accuracy(name, make(), k, path) for name, make, k in sets]
        )
        lines = [worker_memory(np.tile(data.gpt2(768), (times, 1)), path) for times in (1, 10)]
        table("A worker's private memory", ["file", "peak"], lines)


if __name__ == "__main__":
    main()
