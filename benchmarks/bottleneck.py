"""Training through a bottleneck: a 784→128→10 MLP whose hidden layer is held to rank 32.

Usage: python -m benchmarks.bottleneck [FOLDER of CIFAR-10, MNIST or Fashion-MNIST]

The head reads the reconstruction, so it starts from the same weights as with no bottleneck.
Every method sees the same batches, and gets one server operation a batch. Delays are simulated
here, and `bottleneck_time` measures wall time on real processes.
"""

import random
import sys
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks import data
from benchmarks.serving import processes
from benchmarks.timing import FIGURES, keep, table
from eigenstream.core.accumulator import Batch
from eigenstream.core.linalg import polar
from eigenstream.core.method import Contribution, StreamState, age_weight
from eigenstream.core.subspace.methods import subspace_method
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.core.subspace.tracking import LiveBasis
from eigenstream.projection import GAIN, HALF_LIFE
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.streams import StreamSpec

WIDTH, RANK, WORKERS, BATCH, EPOCHS, SEEDS = 128, 32, 4, 128, 2, 8
DELAYS = (0, 7, 15, 20, 30, 60)
ON_CODES = "summary rule, head on the 32 codes"
SETTINGS = SubspaceOptions(RANK, step=GAIN, half_life=HALF_LIFE * RANK)
# Oja and the plain rule each get the best of these, on a seed of its own.
STEPS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class Fixed:
    """A random basis. A synchronous method all-reduces a statistic, and waits out any delay."""

    nbytes, age = 0, 0.0

    def __init__(self, step=None):
        self.step, self.mean = step, torch.zeros(WIDTH)
        self.basis = polar.starting_basis(RANK, WIDTH).float()

    def project(self, hidden, *, decode=True):
        codes = (hidden - self.mean) @ self.basis.T
        return codes @ self.basis + self.mean if decode else codes

    def statistic(self, hidden):
        return hidden.mean(0, keepdim=True)

    def update(self, statistic):
        self.mean = statistic[0].lerp(self.mean, age_weight(BATCH, SETTINGS.half_life))

    def observe(self, hidden, _):
        self.update(statistic := self.statistic(hidden))
        self.nbytes = statistic.nbytes


class Oja(Fixed):
    def statistic(self, hidden):
        centred = hidden - self.mean
        return torch.cat(
            [super().statistic(hidden), self.basis @ centred.T @ centred / len(hidden)]
        )

    def update(self, statistic):
        super().update(statistic)
        orthonormal, triangle = torch.linalg.qr((self.basis + 2 * self.step * statistic[1:]).T)
        self.basis = (orthonormal * triangle.diagonal().sign()).T


class Exact(Fixed):
    """Exact PCA of a running covariance, turned to lie nearest the basis before it."""

    covariance = 0

    def statistic(self, hidden):
        centred = hidden - self.mean
        return torch.cat([super().statistic(hidden), centred.T @ centred / len(hidden)])

    def update(self, statistic):
        super().update(statistic)
        self.covariance = self.covariance * age_weight(BATCH, SETTINGS.half_life) + statistic[1:]
        top = torch.linalg.eigh(self.covariance).eigenvectors[:, -RANK:].T
        self.basis = polar.polar(self.basis @ top.T) @ top


class Served(Fixed):
    """eigenstream's own methods. Each push takes a random number of steps to arrive."""

    def __init__(self, step, delay, seed):
        super().__init__()
        options = replace(SETTINGS, rule="plain", step=step) if step else SETTINGS
        self.method = subspace_method(options.resolve(WIDTH))
        self.workers = [self.method.accumulator() for _ in range(WORKERS)]
        self.live, self.slots, self.travelling = None, {}, []
        self.delay, self.chance, self.ages = delay, random.Random(seed), []

    def observe(self, hidden, now):
        worker = self.workers[now % WORKERS]
        worker.fade((WORKERS - 1) * BATCH)
        worker.add(Batch(hidden, at_once=True), LiveBasis(0, self.basis, self.mean, None))
        pushed = Contribution(worker.snapshot(), now * BATCH, worker.gradient)
        self.travelling.append((now + self.chance.randint(0, self.delay), now % WORKERS, pushed))
        for _, slot, arrived in (push for push in self.travelling if push[0] == now):
            if slot not in self.slots or arrived.clock > self.slots[slot].clock:
                self.slots[slot] = arrived
        self.travelling = [push for push in self.travelling if push[0] > now]
        if now == 100:
            StreamSpec("data", self.method).write_contribution(message := pb.Cache(), pushed)
            self.nbytes = message.ByteSize()
        if self.slots:
            self.live = StreamState("data", self.method, self.slots, now * BATCH, self.live).step()
            self.basis, self.mean = self.live.basis, self.live.mean
            self.ages += [now - part.clock // BATCH for part in self.slots.values()]
            self.age = sum(self.ages) / len(self.ages)


@cache
def dataset(folder):
    return [
        torch.from_numpy(part)
        for train in (True, False)
        for part in data.images(folder, train=train)
    ]


def network(inputs, seed, bottleneck=WIDTH):
    torch.manual_seed(seed)
    return nn.ModuleList(
        [nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU()), nn.Linear(bottleneck, 10)]
    )


def quality(hidden, basis):
    covariance = torch.cov(hidden.double().T)
    values, vectors = torch.linalg.eigh(covariance)
    kept = float((basis.double() @ covariance * basis).sum())
    cosine = torch.linalg.svdvals(basis.double() @ vectors[:, -RANK:]).clamp_max(1)
    return {
        "residual": float((values.sum() - kept) / values[:-RANK].sum()),
        "angle": float(cosine.acos().rad2deg().mean()),
        "captured": kept / float(values.sum()),
        "defect": polar.defect(basis),
    }


def train(folder, name, step, delay, seed):
    """The subspace's figures are means over the second epoch, on the test images."""
    torch.set_num_threads(1)
    pixels, labels, test_pixels, test_labels = dataset(folder)
    rule = Served(step, delay, seed) if "rule" in name else RULES[name](step)
    whole, decode = name == "no bottleneck", name != ON_CODES
    project = nn.Identity() if whole else partial(rule.project, decode=decode)
    body, head = model = network(pixels.shape[1], seed, WIDTH if decode else RANK)
    optimiser, checks = torch.optim.Adam(model.parameters()), []
    order = torch.Generator().manual_seed(seed)
    batches = [
        rows
        for _ in range(EPOCHS)
        for rows in torch.randperm(len(pixels), generator=order).split(BATCH)
    ]
    for now, rows in enumerate(batches):
        hidden = body(pixels[rows])
        optimiser.zero_grad()
        nn.functional.cross_entropy(head(project(hidden)), labels[rows]).backward()
        optimiser.step()
        rule.observe(hidden.detach(), now)
        if now >= len(batches) // 2 and (len(batches) - 1 - now) % 100 == 0:
            hidden = body(test_pixels).detach()
            checks.append({} if whole else quality(hidden, rule.basis))
    correct = head(project(hidden)).argmax(1) == test_labels
    found = {key: float(np.mean([check[key] for check in checks])) for key in checks[0]}
    return found | {
        "accuracy": 100 * float(correct.float().mean()),
        "age": rule.age,
        "bytes": rule.nbytes,
    }


RULES = {
    "no bottleneck": Fixed,
    "fixed random": Fixed,
    "synchronous PCA": Exact,
    "synchronous Oja": Oja,
}
COLUMNS = {
    "accuracy": ("accuracy, %", ".2f"),
    "residual": ("residual / best", ".3f"),
    "angle": ("mean angle, °", ".1f"),
    "captured": ("captured", ".4f"),
    "defect": ("defect", ".0e"),
    "age": ("cache age, steps", ".1f"),
    "bytes": ("bytes a push", ",.0f"),
}


def main(folder):
    with processes(torch.get_num_threads()) as (pool, _):

        def runs(name, step, delay, seeds):
            return [pool.submit(train, folder, name, step, delay, seed) for seed in seeds]

        steps = {}
        for name, delay in (("synchronous Oja", 0), ("plain rule", 20)):
            tried = {step: runs(name, step, delay, [SEEDS])[0] for step in STEPS}
            steps[name] = min(STEPS, key=lambda step, tried=tried: tried[step].result()["residual"])
        cases = [
            *product(RULES, [0]),
            *product(["plain rule", "summary rule"], DELAYS),
            (ON_CODES, 20),
        ]
        pending = {(n, delay): runs(n, steps.get(n), delay, range(SEEDS)) for n, delay in cases}
        results = {case: [run.result() for run in seeds] for case, seeds in pending.items()}
    lines = []
    for (name, delay), seeds in results.items():
        means = [
            format(np.mean([s[key] for s in seeds]), form) if key in seeds[0] else ""
            for key, (_, form) in COLUMNS.items()
        ]
        gaps = [
            s["accuracy"] - b["accuracy"]
            for s, b in zip(seeds, results["no bottleneck", 0], strict=True)
        ]
        paired = f"{np.mean(gaps):+.2f} ± {np.std(gaps, ddof=1) / SEEDS**0.5:.2f}"
        lines.append([name, delay if "rule" in name else "", means[0], paired, *means[1:]])
    headings = [heading for heading, _ in COLUMNS.values()]
    table(
        f"Means of {SEEDS} seeds; steps {steps}",
        ["method", "delay", headings[0], "paired gap", *headings[1:]],
        lines,
    )
    keep("bottleneck", {"steps": steps})
    plot(results)


def plot(results):
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    panels = figure.subplots(2, 4).flat
    for (key, (heading, _)), axes in zip(COLUMNS.items(), panels, strict=False):
        for colour, name in enumerate([*RULES, "plain rule", "summary rule"]):
            seeds = [results.get((name, delay), results[name, 0]) for delay in DELAYS]
            if key in seeds[0][0] and (key == "accuracy" or not name.startswith(("no ", "fixed"))):
                values = np.array([[seed[key] for seed in each] for each in seeds])
                spread = values.std(1, ddof=1) / SEEDS**0.5
                axes.errorbar(DELAYS, values.mean(1), spread, color=f"C{colour}", label=name)
        axes.set(title=heading, xlabel="longest delay, steps")
    panels[7].axis("off")
    panels[7].legend(*panels[0].get_legend_handles_labels(), loc="center")
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / "bottleneck.png", dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else data.FASHION)
