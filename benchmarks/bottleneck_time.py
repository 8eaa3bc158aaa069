"""The bottleneck experiment's wall time, on four real processes. Run `bottleneck` first.

The MLP is trained by DDP. The two rules go through a real server; the others all-reduce.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import nn

import eigenstream as es
from benchmarks import data
from benchmarks.bottleneck import BATCH, RANK, RULES, SEEDS, WIDTH, WORKERS, dataset, network
from benchmarks.serving import join_group, processes, server
from benchmarks.timing import FIGURES, RESULTS, hardware, table
from tests.processes import free_port

TARGET = 0.82
METHODS = ["fixed random", "synchronous PCA", "synchronous Oja", "plain rule", "summary rule"]


class AllReduced(nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def forward(self, hidden):
        self.hidden = hidden.detach()
        return self.rule.project(hidden)

    def sync(self):
        dist.all_reduce(statistic := self.rule.statistic(self.hidden))
        self.rule.update(statistic / WORKERS)

    def close(self):
        pass


def time_to_target(folder, name, step, seed, address):
    """Seconds and steps of training, leaving out the time to evaluate."""
    pixels, labels, test_pixels, test_labels = dataset(folder)
    if name.endswith("rule"):
        options = {
            "rule": name.split()[0],
            "step": step,
            "server": address,
            "job": f"{name} {seed}",
        }
        layer = es.Projection.live(WIDTH, RANK, "reconstruct", **options)
    else:
        layer = AllReduced(RULES[name](step))
    body, head = network(pixels.shape[1], seed)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(body, layer, head))
    optimiser, seconds, reached = torch.optim.Adam(model.parameters()), 0.0, torch.zeros(1)
    for steps, rows in enumerate(torch.randint(len(pixels), (5000, WORKERS, BATCH // WORKERS)), 1):
        began, own = time.perf_counter(), rows[dist.get_rank()]
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(pixels[own]), labels[own]).backward()
        optimiser.step()
        layer.sync()
        seconds += time.perf_counter() - began
        if steps % 20 == 0:
            with torch.no_grad():
                own = slice(dist.get_rank(), None, WORKERS)
                reached[0] = (
                    model.module.eval()(test_pixels[own]).argmax(1) == test_labels[own]
                ).sum()
            model.train()
            dist.all_reduce(reached)
            if reached >= TARGET * len(test_labels):
                break
    layer.close()
    return seconds, steps


def worker(rank, port, folder, steps, address):
    join_group(rank, WORKERS, port)
    runs = [
        [time_to_target(folder, name, steps.get(name), seed, address) for name in METHODS]
        for seed in range(SEEDS)
    ]
    dist.destroy_process_group()
    return np.array(runs)


def main(folder):
    print(hardware())
    steps, port = json.loads((RESULTS / "bottleneck.json").read_text())["steps"], free_port()
    with server(OMP_NUM_THREADS="1") as real, processes(WORKERS) as (pool, _):
        ranks = [
            pool.submit(worker, rank, port, folder, steps, real.address) for rank in range(WORKERS)
        ]
        seconds, taken = ranks[0].result().T
    lines = [
        (name, f"{s.mean():.2f} ± {s.std(ddof=1) / SEEDS**0.5:.2f} s", f"{n.mean():.0f}")
        for name, s, n in zip(METHODS, seconds, taken, strict=True)
    ]
    table(f"Wall time to {TARGET:.0%} test accuracy", ["method", "time", "steps"], lines)
    figure = Figure(figsize=(6, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.barh(METHODS, seconds.mean(1), xerr=seconds.std(1, ddof=1) / SEEDS**0.5)
    axes.set(xlabel=f"seconds to {TARGET:.0%} test accuracy")
    figure.savefig(FIGURES / "bottleneck-time.png", dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else data.FASHION)
