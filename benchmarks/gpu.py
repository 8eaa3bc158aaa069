"""Times the kernels on a GPU, beside cuBLAS and torch.linalg. With none, it counts their work."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from triton.testing import do_bench

import eigenstream as es
from benchmarks import data
from benchmarks.timing import duration, table
from eigenstream.core.kernels import scan, update
from eigenstream.core.linalg import gram_schmidt, polar
from eigenstream.core.subspace.settings import SubspaceSettings

ROWS, WIDTH, RANK, CACHES, FEATURES = 65_536, 4096, 64, 8, 1024
SIZE = SubspaceSettings(WIDTH, RANK).size
STACK = CACHES * (SIZE + 1)
# The bytes that each must read, and its operations, leaving out work on k×k matrices.
WORK = {
    "worker's step": (2 * 2 * ROWS * WIDTH, 4 * ROWS * WIDTH * SIZE),
    "polar update": (4 * WIDTH * (2 * STACK + 14 * RANK), 4 * WIDTH * RANK * (STACK + 4 * RANK)),
    "MGS update": (8 * FEATURES**3 // gram_schmidt.PANEL, 4 * FEATURES**3),
}


def seconds(call):
    return do_bench(call, return_mode="median") / 1e3


def worker_step():
    rows = torch.randn(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    probe, shift = polar.starting_basis(SIZE, WIDTH).to(rows), torch.zeros(WIDTH, device="cuda")
    ours = seconds(partial(scan.fused_scan, rows, None, shift, probe))
    square = seconds(lambda: rows.T @ rows)
    bandwidth, rate = 2 * rows.nbytes / seconds(rows.clone), 2 * ROWS * WIDTH**2 / square
    limit = max(WORK["worker's step"][0] / bandwidth, WORK["worker's step"][1] / rate)

    def unfused():
        centred = rows - shift.to(rows)
        return (centred @ probe.T).T @ centred, centred.sum(0), torch.linalg.vector_norm(centred)

    yield "worker's step", ours, "XᵀX in bfloat16", square, "5×"
    yield "worker's step", ours, "its memory or arithmetic limit", limit, "0.5×"
    yield "worker's step", ours, "the same through cuBLAS", seconds(unfused), "1×"


def polar_update():
    stack, basis = (
        torch.randn(STACK, WIDTH, device="cuda"),
        polar.starting_basis(RANK, WIDTH).float().cuda(),
    )
    stack *= torch.arange(1, WIDTH + 1, device="cuda") ** -0.5
    weights = torch.full((STACK,), 1 / float(stack.square().sum()), device="cuda")
    replay = update.Replay(partial(update.summary_update, gain=0.5))
    replay(basis, stack, weights)
    torch.cuda.set_sync_debug_mode("error")
    replay(basis, stack, weights)
    torch.cuda.set_sync_debug_mode("default")

    def eager():
        image = basis @ stack.T * weights @ stack
        moved = 0.5 * basis + 0.5 * torch.linalg.solve(image @ basis.T, image)
        values, vectors = torch.linalg.eigh(moved @ moved.T)
        return vectors * values.rsqrt() @ vectors.T @ moved

    ours = seconds(replay.graph.replay)
    yield "polar update", ours, "eager torch.linalg", seconds(eager), "5×"
    yield "polar update", ours, "the target", 100e-6, "1×"


def head_update():
    rows, targets = torch.randn(FEATURES, FEATURES + 10, device="cuda").double().split(FEATURES, 1)
    weight = targets.T.contiguous()

    def ours():
        done = gram_schmidt.orthogonalise(rows, targets)
        return gram_schmidt.correct(weight, done.basis, done.targets, 1.0)

    def by_qr():
        basis, triangle = torch.linalg.qr(rows.T)
        carried = torch.linalg.solve_triangular(triangle.T, targets, upper=False)
        return weight + (carried.T - weight @ basis) @ basis.T

    yield "MGS update", seconds(ours), "torch.linalg.qr", seconds(by_qr), "2×"


def whole_fit():
    rows = data.power_law(400_000, 1024)
    covariance = data.covariance(rows)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "rows.npy"), rows)
        command = (
            "-m",
            "eigenstream",
            "fit",
            "rows.npy",
            "--rank",
            "32",
            "--workers",
            "3",
            "--out",
            "out",
        )
        subprocess.run([sys.executable, *command], cwd=folder, check=True)
        found = es.load(Path(folder, "out"))["data"]
    excess = data.excess_residual(found.components, covariance, np.linalg.eigvalsh(covariance))
    print(
        f"three CUDA workers and a CUDA server: {found.count:,} rows, excess residual {excess:.5f}"
    )
    assert found.count == len(rows)
    assert excess < 5e-4


if __name__ == "__main__":
    counted = [
        (name, f"{nbytes / 1e6:,.0f} MB", f"{operations / 1e9:,.1f}e9")
        for name, (nbytes, operations) in WORK.items()
    ]
    table("Work, by counting", ["", "bytes read", "operations"], counted)
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here, so nothing was timed.")
    lines = [
        (name, duration(ours), other, duration(theirs), f"{theirs / ours:.2f}×", target)
        for part in (worker_step, polar_update, head_update)
        for name, ours, other, theirs, target in part()
    ]
    table(
        torch.cuda.get_device_name(), ["", "time", "against", "its time", "ratio", "target"], lines
    )
    whole_fit()
