"""Sizes, timing, rows and judges that the GPU benchmarks share."""

import time
from dataclasses import dataclass

import torch

from benchmarks import data
from benchmarks.timing import Timing, duration

CUDA = torch.device("cuda", 0)
BLOCK_ROWS = 65_536


@dataclass(frozen=True)
class Sizes:
    """By default those that the targets are for. The blocks are then Llama 3 8B's."""

    rank: int = 64
    width: int = 4096
    mlp_width: int = 14_336
    vocabulary: int = 32_000
    blocks: int = 4
    tokens: int = 8192  # in a batch, padding included
    batches: int = 64
    rows: int = 1 << 20
    workers: tuple[int, ...] = (8, 64)
    updates: int = 256
    rounds: int = 5
    steps: int = 100  # of L-BFGS


SMALL = Sizes(
    rank=4,
    width=256,
    mlp_width=512,
    vocabulary=500,
    blocks=2,
    tokens=512,
    batches=4,
    rows=4096,
    workers=(2,),
    updates=2,
    rounds=1,
    steps=2,
)


@dataclass(frozen=True)
class Figure:
    """One measurement, and the target for it on an H100."""

    name: str
    found: str
    target: str
    met: bool


def timed(call):
    """A call's seconds, from an idle device until it is idle again, and its value."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    value = call()
    torch.cuda.synchronize()
    return time.perf_counter() - began, value


def race(contenders, rounds):
    """Run each in turn, after a round that warms them up and is not timed."""
    timings = {name: Timing() for name in contenders}
    for number in range(rounds + 1):
        for name, call in contenders.items():
            timings[name].value = None  # frees its memory for the call
            seconds, timings[name].value = timed(call)
            if number:
                timings[name].runs.append(seconds)
    return timings


def span(timing):
    return f"{duration(min(timing.runs))} to {duration(max(timing.runs))}"


def judge(blocks):
    """A function that gives a basis's excess residual on these rows, from float64 sums."""
    count, total, scatter = 0, 0, 0
    for block in blocks:
        rows = block.double()
        count, total, scatter = count + len(rows), total + rows.sum(0), scatter + rows.T @ rows
    covariance = (scatter - total.outer(total) / count) / count
    truth = covariance.cpu().numpy(), torch.linalg.eigvalsh(covariance).cpu().numpy()
    return lambda basis: f"{max(data.excess_residual(basis.cpu().numpy(), *truth), 0):.5f}"


class Scatter:
    """The peer: the rows' sum, and XᵀX by one product on the tensor cores. It never waits."""

    def __init__(self, width, dtype):
        self.count, self.total = 0, torch.zeros(width, device=CUDA)
        self.matrix = torch.zeros(width, width, dtype=dtype, device=CUDA)

    def add(self, rows):
        self.count += len(rows)
        self.total += rows.sum(0, dtype=torch.float32)
        if rows.dtype == self.matrix.dtype:
            self.matrix.addmm_(rows.T, rows)
        else:
            torch.addmm(self.matrix, rows.T, rows, self.matrix.dtype, out=self.matrix)

    def components(self, rank):
        centred = self.matrix.float().addr(self.total, self.total, alpha=-1 / self.count)
        return torch.linalg.eigh(centred).eigenvectors[:, -rank:].T


def power_law(count, width, dtype):
    """Rows like those of `data.power_law`, made on the device."""
    spread = torch.arange(1, width + 1.0, device=CUDA) ** -0.5
    spread[:4] *= 30
    mixing = spread[:, None] * torch.linalg.qr(torch.randn(width, width, device=CUDA)).Q
    rows = torch.empty(count, width, dtype=dtype, device=CUDA)
    for block in rows.split(BLOCK_ROWS):
        block.copy_(torch.randn(block.shape, device=CUDA) @ mixing + 0.1)
    return rows
