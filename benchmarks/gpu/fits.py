"""`PCA.fit` beside XᵀX with `eigh`, and `torch.pca_lowrank`."""

from contextlib import contextmanager
from functools import partial

import torch

import eigenstream as es
from benchmarks.gpu.common import BLOCK_ROWS, CUDA, Figure, Scatter, judge, power_law, race, span
from benchmarks.timing import duration, table

FIT = "`PCA.fit`"


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def fit_peers(rows, rank):
    def covariance(dtype):
        scatter = Scatter(rows.shape[1], torch.float32)
        for block in rows.split(BLOCK_ROWS):
            scatter.add(block.to(dtype))
        return scatter.components(rank)

    def low_rank(size):
        return torch.pca_lowrank(rows.float(), size)[2][:, :rank].T

    return {
        "XᵀX in bfloat16, `eigh`": partial(covariance, torch.bfloat16),
        "XᵀX in TF32, `eigh`": tf32()(partial(covariance, torch.float32)),
        "`torch.pca_lowrank` in TF32, q=k+10": tf32()(partial(low_rank, rank + 10)),
        "`torch.pca_lowrank` in TF32, q=2k": tf32()(partial(low_rank, 2 * rank)),
    }


def fitted(sizes, count, dtype):
    rows = power_law(count, sizes.width, dtype)
    ours = {FIT: lambda: es.PCA(sizes.rank).fit(rows).components_}
    timings = race(ours | fit_peers(rows, sizes.rank), sizes.rounds)
    excess = judge(rows.split(BLOCK_ROWS // 4))
    lines = [(name, duration(t.seconds), span(t), excess(t.value)) for name, t in timings.items()]
    shape = f"{count:,}×{sizes.width} in {str(dtype).removeprefix('torch.')}"
    table(f"{shape}, k={sizes.rank}", ["", "time", "range", "excess residual"], lines)
    seconds = timings.pop(FIT).seconds
    ratio = min(timing.seconds for timing in timings.values()) / seconds
    name = f"{FIT} on {shape}, speed-up over the fastest peer"
    return Figure(name, f"{ratio:.2f}×", "at least 2×", ratio >= 2)


def fit(sizes):
    """A small card gets fewer rows, since `pca_lowrank` holds up to three copies of them."""
    count = sizes.rows
    while 3 * 4 * count * sizes.width > torch.cuda.mem_get_info(CUDA)[0]:
        count //= 2
    for dtype in (torch.float32, torch.bfloat16):
        yield fitted(sizes, count, dtype)
        torch.cuda.empty_cache()
