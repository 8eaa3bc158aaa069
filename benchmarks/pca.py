"""`PCA.fit` beside its peers. Arguments pick shapes by a part of their name."""

import os
import sys
from functools import partial
from unittest import mock

import numpy as np
import scipy.linalg
import torch
from matplotlib.figure import Figure
from sklearn import decomposition
from threadpoolctl import threadpool_info

import eigenstream as es
from benchmarks import data
from benchmarks.timing import FIGURES, duration, hardware, keep, race, table
from eigenstream.core.devices import CPU, fast_bfloat16
from eigenstream.core.linalg.products import matmul
from eigenstream.core.subspace import covariance as covariances
from eigenstream.core.subspace import nystrom
from eigenstream.core.subspace.settings import ROWS_FOR_3K, SubspaceOptions

# faiss has an OpenBLAS too old to know new processors, so it is told which kernels NumPy chose.
_KERNELS = next(pool["architecture"] for pool in threadpool_info() if pool.get("architecture"))
with mock.patch.dict(os.environ, OPENBLAS_CORETYPE=_KERNELS):
    import faiss
    import torchdr

# Those marked * were kept aside until the tuning was over.
SHAPES = {
    "GPT-2 131,072×768": (partial(data.gpt2, 768), [32, 256, 512]),
    "GPT-2 131,072×3072": (partial(data.gpt2, 3072), [64, 256, 512]),
    "power law 131,072×8192": (partial(data.power_law, data.ROWS, 8192), [64]),
    "power law 400,000×384": (partial(data.power_law, 400_000, 384), [16]),
    "power law 8,000×4096": (partial(data.power_law, 8_000, 4096), [128]),
    "*power law 40,000×1280": (partial(data.power_law, 40_000, 1280), [24]),
    "*power law 250,000×2048": (partial(data.power_law, 250_000, 2048), [48]),
    "*power law 12,000×5120": (partial(data.power_law, 12_000, 5120), [100]),
    "*Fashion-MNIST 60,000×784": (lambda: data.images()[0], [20]),
}
OURS, OURS_FLOAT32, INCREMENTAL = (
    "eigenstream",
    "eigenstream, float32",
    "scikit-learn IncrementalPCA",
)
BFLOAT16 = "bfloat16 XᵀX"
GOOD = 1e-3  # an excess residual that is as good as exact for any practical purpose


def in_float32(rows, rank):
    with (
        mock.patch.object(nystrom, "fast_bfloat16", return_value=False),
        mock.patch.object(covariances, "fast_bfloat16", return_value=False),
    ):
        return es.PCA(rank).fit(rows).components_


def torch_covariance(rows, rank):
    """What each rank does around its all-reduce. One process with all the threads needs none."""
    total, scatter = 0, 0
    for block in torch.from_numpy(rows).split(8192):
        total, scatter = total + block.sum(0), scatter + block.T @ block
    return torch.linalg.eigh(scatter - total.outer(total) / len(rows)).eigenvectors[:, -rank:].T


def bfloat16_covariance(rows, rank, solve):
    """On a CPU each block's product is rounded to bfloat16. Short blocks average that error out."""
    rows = torch.from_numpy(rows)
    mean, scatter = rows.mean(0), torch.zeros(rows.shape[1], rows.shape[1])
    buffer = torch.empty(2048, rows.shape[1], dtype=torch.bfloat16)
    for block in rows.split(len(buffer)):
        centred = torch.sub(block, mean, out=buffer[: len(block)])
        scatter += centred.T @ centred
    return solve(scatter, rank)


def partial_eigh(scatter, rank):
    wanted = len(scatter) - rank, len(scatter) - 1
    return scipy.linalg.eigh(scatter.numpy(), subset_by_index=wanted, check_finite=False)[1].T


def randomised_eigh(scatter, rank):
    """Quicker than `partial_eigh` or ARPACK at low ranks, and still accurate."""
    size = min(max(3 * rank // 2, rank + 16), len(scatter))
    return torch.svd_lowrank(scatter, size)[0][:, :rank].T


def faiss_pca(rows, rank):
    pca = faiss.PCAMatrix(rows.shape[1], rank)
    pca.train(rows)
    return faiss.vector_to_array(pca.A).reshape(rank, -1)


def torchdr_exact(rows, rank):
    batches = list(torch.from_numpy(rows).split(8192))
    return torchdr.ExactIncrementalPCA(rank, device="cpu").fit(batches).components_


def contenders(rows, rank):
    def scikit(solver):
        return decomposition.PCA(rank, svd_solver=solver, random_state=0).fit(rows).components_

    def low_rank(size):
        return torch.pca_lowrank(torch.from_numpy(rows), min(size, rows.shape[1]))[2][:, :rank].T

    every = {
        OURS: lambda: es.PCA(rank).fit(rows).components_,
        OURS_FLOAT32: partial(in_float32, rows, rank),
        "scikit-learn covariance_eigh": partial(scikit, "covariance_eigh"),
        "scikit-learn randomized": partial(scikit, "randomized"),
        "torch.pca_lowrank, q=k+10": partial(low_rank, rank + 10),
        "torch.pca_lowrank, q=2k": partial(low_rank, 2 * rank),
        "torch XᵀX, eigh": partial(torch_covariance, rows, rank),
        "faiss PCAMatrix": partial(faiss_pca, rows, rank),
        "TorchDR ExactIncrementalPCA": partial(torchdr_exact, rows, rank),
    }
    if fast_bfloat16(CPU):  # elsewhere it is emulated, and slower than float32
        for name, solve in (("partial eigh", partial_eigh), ("svd_lowrank", randomised_eigh)):
            every[f"{BFLOAT16}, {name}"] = partial(bfloat16_covariance, rows, rank, solve)
    if rows.shape[1] > 4096:  # these need minutes there, and scikit-learn's exact solver is quicker
        del every["torch XᵀX, eigh"], every["faiss PCAMatrix"], every["TorchDR ExactIncrementalPCA"]
    elif rank <= 64 and rows.shape[1] <= 1024:
        incremental = partial(decomposition.IncrementalPCA, rank, batch_size=1024)
        every[INCREMENTAL] = lambda: incremental().fit(rows).components_
    return every


def product_rate(dtype):
    """The most operations a second that this processor gave on a large product."""
    left, right = torch.randn(2, 2048, 2048).to(dtype)
    return 2 * 2048**3 / min(race({"": lambda: matmul(left, right.T)}, 10)[""].runs)


def share_of_rate(shape, rank, seconds, first_pass, float32):
    """The time that the products alone would take at the measured rates, over the time taken."""
    (count, width), settings = shape, SubspaceOptions(rank).resolve(shape[1], count=shape[0])
    if settings.exact:
        return count * width**2 / float32 / seconds
    if count < ROWS_FOR_3K * rank:  # three passes of the shortest sketch
        first_pass, settings = first_pass / 3, SubspaceOptions(rank).resolve(width)
    return count * width * (4 * settings.height / first_pass + 2 * rank / float32) / seconds


def quickest(peers):
    """The seconds of the fastest peer, and of the fastest accurate one."""
    accurate = [seconds for seconds, _, error in peers.values() if error < GOOD]
    return min(seconds for seconds, _, _ in peers.values()), min(accurate)


def main(picks):
    float32 = product_rate(torch.float32)
    best = product_rate(torch.bfloat16) if fast_bfloat16(CPU) else float32
    print(
        f"{hardware()}\nproducts: {float32 / 1e9:.0f} GFLOP/s in float32, {best / 1e9:.0f} at best"
    )
    results, summary = {}, []
    for name, (make, ranks) in SHAPES.items():
        if not (
            ranks := [k for k in ranks if not picks or any(p in f"{name}, k={k}" for p in picks)]
        ):
            continue
        rows = make()
        covariance = data.covariance(rows)
        spectrum = np.linalg.eigvalsh(covariance)
        for rank in ranks:
            found = results[f"{name}, k={rank}"] = {
                who: (
                    timing.seconds,
                    timing.peak,
                    data.excess_residual(timing.value, covariance, spectrum),
                )
                for who, timing in race(contenders(rows, rank), 7, budget=5).items()
            }
            lines = [
                (who, duration(s), f"{peak / 1e6:,.0f} MB", f"{max(e, 0):.6f}")
                for who, (s, peak, e) in found.items()
            ]
            table(f"{name}, k={rank}", ["", "time", "peak memory", "excess residual"], lines)
            peers = {who: figures for who, figures in found.items() if not who.startswith(OURS)}
            plain_peers = {who: peers[who] for who in peers if not who.startswith(BFLOAT16)}
            rivals = zip(quickest(peers), quickest(plain_peers), strict=True)
            ours, plain = found[OURS][0], found[OURS_FLOAT32][0]
            shares = [
                share_of_rate(rows.shape, rank, *run, float32)
                for run in ((ours, best), (plain, float32))
            ]
            summary.append(
                [
                    f"{name}, k={rank}",
                    f"{duration(ours)} ({duration(plain)})",
                    f"{max(found[OURS][2], 0):.5f}",
                ]
                + [f"{peer / ours:.1f}× ({other / plain:.1f}×)" for peer, other in rivals]
                + [f"{peers[INCREMENTAL][0] / ours:.0f}×" if INCREMENTAL in peers else ""]
                + [f"{shares[0]:.0%} ({shares[1]:.0%})"]
            )
    headings = [
        "rows",
        "time",
        "excess",
        "fastest peer",
        "fastest accurate peer",
        "IncrementalPCA",
        "share of rate",
    ]
    table("Speed-ups, with float32 products on both sides in brackets", headings, summary)
    keep("pca", results)
    if not picks:
        plot(results)


def plot(results):
    shown = [name for name in results if name.endswith(("k=32", "k=64"))]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shown)), shown, strict=True):
        order = sorted(results[name], key=lambda who: -results[name][who][0])
        errors = [results[name][who][2] for who in order]
        colours = [
            "C0" if w.startswith(OURS) else "0.6" if e < GOOD else "C1"
            for w, e in zip(order, errors, strict=True)
        ]
        bars = axes.barh(
            [w.replace("scikit-learn", "sklearn") for w in order],
            [results[name][w][0] for w in order],
            color=colours,
        )
        axes.bar_label(bars, fmt="%.3g", fontsize=7, padding=2)
        axes.set(xscale="log", xlabel="seconds")
        axes.set_title(name, fontsize=9, loc="right")
        axes.margins(x=0.2)
        axes.tick_params(labelsize=7)
    figure.supxlabel(f"Orange: an excess residual above {GOOD}", fontsize=8)
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / "pca.png", dpi=130)


if __name__ == "__main__":
    main(sys.argv[1:])
