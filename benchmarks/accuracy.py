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
    return (
        f"{name}, k={rank}",
        *(f"{e:.5f}" for e in excesses),
        f"{max(errors):.0e}",
        f"{max(defects):.0e}",
    )


def one_pass(name, rows, rank):
    """Each figure is the worst over three sizes of batch."""
    covariance = data.covariance(rows)
    spectrum, figures = np.linalg.eigvalsh(covariance), []
    for size in (256, 1024, 8192):
        stream = es.PCA(rank, method="sketch")
        for start in range(0, len(rows), size):
            stream.partial_fit(rows[start : start + size])
        whitening = stream.components_ / np.sqrt(stream.explained_variance_)[:, None]
        whitened = whitening @ covariance @ whitening.T
        excess = data.excess_residual(stream.components_, covariance, spectrum)
        error = abs(1 / np.diag(whitened) - 1).max()
        figures.append((excess, error, np.linalg.norm(whitened - np.eye(rank), 2)))
    excess, error, whitening = np.max(figures, 0)
    return f"{name}, k={rank}", f"{excess:.5f}", f"{error:.1%}", f"{whitening:.3f}"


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
    streams = [*sets, ("GPT-2, d=768", sets[1][1], 32), ("24 topics, d=1024", data.topics, 32)]
    lines = [one_pass(name, make(), k) for name, make, k in streams]
    table("One pass", ["sorted rows", "excess", "worst variance", "whitening"], lines)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.npy")
        headings = [
            "rows",
            "shuffled",
            "sorted",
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
