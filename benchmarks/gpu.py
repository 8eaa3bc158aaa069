"""Times the kernels on a GPU, beside cuBLAS and torch.linalg."""

import subprocess
import sys
import tempfile
import timeit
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
from eigenstream.core.subspace.settings import sketch_height
from tests import standin

# The stand-in device shows only that this runs, so it gets small sizes and a plain clock.
ROWS, WIDTH, RANK, CACHES, FEATURES = (
    (2048, 256, 4, 2, 16) if standin.active() else (65_536, 4096, 64, 8, 1024)
)
SIZE = sketch_height(WIDTH, RANK)


def seconds(call):
    if standin.active():
        return timeit.timeit(call, number=1)
    return do_bench(call, return_mode="median") / 1e3


def worker_step():
    rows = torch.randn(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    test_matrix, shift = (
        polar.starting_basis(SIZE, WIDTH).to(rows),
        torch.zeros(WIDTH, device="cuda"),
    )
    ours = seconds(partial(scan.fused_scan, rows, None, shift, test_matrix))
    square = seconds(lambda: rows.T @ rows)
    bandwidth, rate = 2 * rows.nbytes / seconds(rows.clone), 2 * ROWS * WIDTH**2 / square
    limit = max(2 * rows.nbytes / bandwidth, 4 * ROWS * WIDTH * SIZE / rate)

    def unfused():
        centred = rows - shift.to(rows)
        return (
            (centred @ test_matrix.T).T @ centred,
            centred.sum(0),
            torch.linalg.vector_norm(centred),
        )

    yield "worker's step", ours, "XᵀX in bfloat16", square, "5×"
    yield "worker's step", ours, "its memory or arithmetic limit", limit, "0.5×"
    yield "worker's step", ours, "the same through cuBLAS", seconds(unfused), "1×"


def polar_update():
    stack = torch.randn(CACHES * (SIZE + 1), WIDTH, device="cuda")
    stack *= torch.arange(1, WIDTH + 1, device="cuda") ** -0.5
    basis, variance = polar.starting_basis(RANK, WIDTH).float().cuda(), float(stack.square().sum())
    factors = [(1.0, rows) for rows in stack.chunk(CACHES)]

    def eager():
        image = basis @ stack.T / variance @ stack
        moved = 0.5 * basis + 0.5 * torch.linalg.solve(image @ basis.T, image)
        values, vectors = torch.linalg.eigh(moved @ moved.T)
        return vectors * values.rsqrt() @ vectors.T @ moved

    ours = seconds(partial(update.FusedUpdate(0.5).summary_step, basis, factors, variance))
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
    rows = data.power_law(6 * ROWS, WIDTH // 4)
    covariance = data.covariance(rows)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "rows.npy"), rows)
        command = f"-m eigenstream fit rows.npy --rank {RANK // 2} --workers 3 --out out".split()
        subprocess.run([sys.executable, *command], cwd=folder, check=True)
        found = es.load(Path(folder, "out"))["data"]
    excess = data.excess_residual(found.components, covariance, np.linalg.eigvalsh(covariance))
    print(
        f"three CUDA workers and a CUDA server: {found.count:,} rows, excess residual {excess:.5f}"
    )
    assert found.count == len(rows)
    assert excess < 5e-4


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here.")
    lines = [
        (name, duration(ours), other, duration(theirs), f"{theirs / ours:.2f}×", target)
        for part in (worker_step, polar_update, head_update)
        for name, ours, other, theirs, target in part()
    ]
    table(
        torch.cuda.get_device_name(), ["", "time", "against", "its time", "ratio", "target"], lines
    )
    whole_fit()
