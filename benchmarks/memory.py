"""A 784→512→10 MLP with a frozen first layer, through one-class phases and mixed ones.

Usage: python -m benchmarks.memory [FOLDER of MNIST-format files]
"""

import sys
import time
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import cross_entropy

import eigenstream as es
from benchmarks import data
from benchmarks.serving import processes
from benchmarks.timing import FIGURES, table
from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.adapter import corrected_layer
from eigenstream.core.heads.method import HeadMethod
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.method import Contribution

WIDTH, BATCH, SEEDS, NOISE = 512, 128, 8, 0.2
KEPT = 544  # float32 samples that take as many bytes as the condensed memory's float64 triangle
CORRECTIONS = {
    "selected memory": {"memory": "selected"},
    "condensed memory, squared": {"loss": "squared"},
    "condensed memory (default)": {},
}


@lru_cache(1)
def dataset(folder, seed):
    parts = (data.images(folder, train=train) for train in (True, False))
    return [
        torch.from_numpy(x)
        for pixels, y in parts
        for x in (data.relu_features(pixels, WIDTH, seed), y)
    ]


class Replay:
    """A reservoir of samples. With `seconds` it replays for that long a step, and else once."""

    def __init__(self, head, optimiser, seconds):
        self.head, self.optimiser, self.seconds, self.seen = head, optimiser, seconds, 0
        self.features, self.labels = torch.zeros(KEPT, WIDTH), torch.zeros(KEPT, dtype=torch.long)

    def step(self, features, labels):
        deadline, count = time.process_time() + self.seconds, self.seen + torch.arange(len(labels))
        places = torch.where(count < KEPT, count, (torch.rand(len(count)) * (count + 1)).long())
        self.features[places[places < KEPT]] = features[places < KEPT]
        self.labels[places[places < KEPT]] = labels[places < KEPT]
        self.seen += len(labels)
        while True:
            rows = torch.randint(min(self.seen, KEPT), (BATCH,))
            descend(self.head, self.optimiser, self.features[rows], self.labels[rows])
            if time.process_time() > deadline:
                return


def descend(head, optimiser, features, labels):
    optimiser.zero_grad()
    cross_entropy(head(features), labels).backward()
    optimiser.step()


def stream(features, labels, order, seed, rate=1e-3, correction=None, replay=None):
    """One pass of Adam, beside a correction or a replay. Returns the head and its seconds."""
    torch.manual_seed(seed)
    head = nn.Linear(WIDTH, 10)
    optimiser, began = torch.optim.Adam(head.parameters(), rate), time.process_time()
    corrector = None if correction is None else es.MemoryCorrection(head, **correction)
    replayer = None if replay is None else Replay(head, optimiser, replay * BATCH / len(order))
    for rows in order.split(BATCH):
        descend(head, optimiser, features[rows], labels[rows])
        if corrector:
            corrector.step(labels[rows])
        if replayer:
            replayer.step(features[rows], labels[rows])
    return head, time.process_time() - began


def logistic_regression(features, labels):
    """scikit-learn's default objective, solved by L-BFGS in whitened coordinates."""
    values, vectors = torch.linalg.eigh(torch.cov(features.T))
    mean, whiten, head = features.mean(0), vectors / (values + 1e-4).sqrt(), nn.Linear(WIDTH, 10)
    whitened, optimiser = (
        (features - mean) @ whiten,
        torch.optim.LBFGS(head.parameters(), max_iter=120, line_search_fn="strong_wolfe"),
    )

    def objective():
        optimiser.zero_grad()
        loss = cross_entropy(head(whitened), labels) + (
            head.weight @ whiten.T
        ).square().sum() / 2 / len(labels)
        loss.backward()
        return loss

    optimiser.step(objective)
    return lambda rows: head((rows - mean) @ whiten)


def trial(folder, seed, noise):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    features, true, test_features, test_labels = dataset(folder, seed)
    labels = torch.where(torch.rand(len(true)) < noise, torch.randint(10, true.shape), true)
    mixed, found = torch.randperm(len(true)), {}

    def accuracy(head):
        return 100 * float((head(test_features).argmax(1) == test_labels).float().mean())

    pooled = {
        "pooled ridge": accuracy(es.MemoryClassifier().fit(features, labels).decision_function),
        "pooled logistic regression": accuracy(logistic_regression(features, labels)),
    }
    for phases, order in {
        "one-class": mixed[true[mixed].argsort(stable=True)],
        "mixed": mixed,
    }.items():
        runs = {
            name: stream(features, labels, order, seed, correction=c)
            for name, c in CORRECTIONS.items()
        }
        scores = {name: accuracy(head) for name, (head, _) in runs.items()}
        # The baselines get the best of their learning rates, chosen on the test set itself.
        for name, replay, rates in (
            ("Adam", None, (1e-3, 3e-3, 1e-2)),
            ("replay, once a step", 0, (3e-4, 1e-3, 3e-3)),
            ("replay, equal compute", runs["condensed memory (default)"][1], (1e-4,)),
        ):
            scores[name] = max(
                accuracy(stream(features, labels, order, seed, r, replay=replay)[0]) for r in rates
            )
        found[phases] = scores | pooled
    return found


def error_curves(folder):
    """A noiseless teacher, learned a few samples at a time. Then the basis is thrown away."""
    features, labels = dataset(folder, 0)[:2]
    teacher = es.MemoryClassifier(fit_intercept=False).fit(features, labels).coef_
    samples = features[labels.argsort(stable=True)[:: len(labels) // 1600]].double()
    method = HeadMethod(HeadSettings(WIDTH, 10, ridge=0, intercept=False))
    weight, bias, curves = torch.zeros_like(teacher), teacher.new_zeros(10), []
    for turn in range(2):  # the second is a reset: a new teacher, an empty memory, the same layer
        teacher, memory = teacher.roll(turn, 0), method.accumulator()
        for batch in samples.split(32):
            memory.add(Batch(batch, batch @ teacher.T))
            live = method.step({"": Contribution(memory.snapshot())}, None)
            weight, bias = corrected_layer(weight, bias, live.head, live.excitation, gain=0.3)
            error = float((weight - teacher).norm() / teacher.norm())
            curves.append((error, live.head.excited_rank, live.head.smallest_singular_value))
    error, rank, weakest = np.array(curves).T
    figure, half = Figure(figsize=(12, 3.2), layout="constrained"), len(curves) // 2
    first, second, third = figure.subplots(1, 3, sharey=True)
    first.semilogy(rank[:half], error[:half], ".-")
    first.set(xlabel="excited rank", ylabel="relative error of the head")
    second.loglog(weakest[:half], error[:half], ".-")
    second.set(xlabel="smallest singular value")
    third.semilogy(error, ".-")
    third.axvline(half, color="0.5", linestyle="--")
    third.set(xlabel="corrections at a gain of 0.3; dashed: a reset")
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / "memory.png", dpi=110)


def main(folder):
    error_curves(folder)
    with processes(torch.get_num_threads()) as (pool, _):
        trials = {
            noise: [pool.submit(trial, folder, seed, noise) for seed in range(SEEDS)]
            for noise in (0, NOISE)
        }
        results = {noise: [run.result() for run in runs] for noise, runs in trials.items()}
    cases, lines = list(product(results, ("one-class", "mixed"))), []
    for name in results[0][0]["mixed"]:
        scores = [[seed[phases][name] for seed in results[noise]] for noise, phases in cases]
        lines.append([name, *(f"{np.mean(s):.1f} ± {np.std(s, ddof=1):.1f}" for s in scores)])
    headings = [phases + (f", {noise:.0%} noise" if noise else "") for noise, phases in cases]
    table(
        f"Test accuracy after one pass: mean and deviation of {SEEDS} seeds",
        ["method", *headings],
        lines,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else data.FASHION)
