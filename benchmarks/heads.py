"""Heads on Fashion-MNIST's 512 random ReLU features: speed, skewed workers and learning rates."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV, RidgeCV

import eigenstream as es
from benchmarks import data
from benchmarks.memory import dataset, stream
from benchmarks.serving import server
from benchmarks.timing import duration, hardware, race, table
from tests import truth
from tests.processes import finish, run, start


def speed(features, labels, *test):
    compare([(features[:1000, :64].copy(), labels[:1000]), (features, labels)], *test)


def many(features, labels, *test):
    """Ten noisy versions of each image."""
    pixels, chance = data.images()[0], np.random.default_rng(0)
    noisy = (pixels + 0.05 * chance.standard_normal(pixels.shape, np.float32) for _ in range(10))
    compare([(np.vstack(list(map(data.relu_features, noisy))), np.tile(labels, 10))], *test)


def compare(sets, test_features, test_labels):
    warnings.simplefilter("ignore")  # LogisticRegression stops at its default 100 iterations
    lines = []
    for x, y in sets:
        for ours, theirs, targets in (
            (es.MemoryClassifier(), RidgeClassifierCV(), y),
            (es.MemoryRegressor(), RidgeCV(), np.eye(10, dtype=np.float32)[y]),
            (es.MemoryClassifier("cross-entropy"), LogisticRegression(), y),
            (es.MemoryClassifier("cross-entropy", passes=9), LogisticRegression(), y),
        ):
            timings = race({model: partial(model.fit, x, targets) for model in (ours, theirs)}, 3)
            guesses = [model.predict(test_features[:, : x.shape[1]]) for model in timings]
            right = [((g.argmax(1) if g.ndim > 1 else g) == test_labels).mean() for g in guesses]
            (mine, other), size = (t.seconds for t in timings.values()), f"{len(x):,}×{x.shape[1]}"
            lines.append(
                (
                    size,
                    f"`{ours}`",
                    duration(mine),
                    f"{right[0]:.1%}",
                    f"`{theirs}`",
                    duration(other),
                    f"{right[1]:.1%}",
                    f"{other / mine:.1f}×",
                )
            )
    table(
        "Fitting",
        ["rows", "ours", "time", "accuracy", "peer", "time", "accuracy", "speed-up"],
        lines,
    )


def workers(features, labels, test_features, test_labels):
    def accuracy(model):
        return f"{(model.predict(test_features) == test_labels).mean():.2%}"

    lines = [
        (
            "pooled `LogisticRegression`, converged",
            accuracy(LogisticRegression(max_iter=2000).fit(features, labels)),
            "",
        )
    ]
    with tempfile.TemporaryDirectory() as name, server(OMP_NUM_THREADS="1") as real:
        folder = Path(name)

        def command(site, rows):
            np.save(folder / f"{site}.npy", features[rows])
            np.save(folder / f"{site}-labels.npy", labels[rows])
            return (
                "fit-head",
                folder / f"{site}.npy",
                "--targets",
                folder / f"{site}-labels.npy",
                "--out",
                folder / site,
            )

        for count in (1, 10, 16):
            run(*command("all", labels.argsort(kind="stable")), "--workers", count).succeeded()
            head = es.load(folder / "all")["data"]
            error = abs(
                head.weight.numpy() - truth.ridge(features, np.eye(10)[labels], head.ridge)[0]
            ).max()
            lines.append(
                (
                    f"squared, sorted rows, `--workers {count}`",
                    accuracy(head),
                    f"{error:.0e} from pooled ridge",
                )
            )
        for job, flags in {"3 passes": ["--passes", 3], "default": []}.items():
            flags = [
                *flags,
                "--loss",
                "cross-entropy",
                "--server",
                real.address,
                "--job",
                job,
                "--expect",
                5,
            ]
            before = real.status().pushes["accepted"]
            sites = [
                start(*command(str(s), labels // 2 == s), *flags, "--site", s, OMP_NUM_THREADS="1")
                for s in range(5)
            ]
            for site in sites:
                finish(site).succeeded()
            pushes = (real.status().pushes["accepted"] - before) / 5
            lines.append(
                (
                    f"cross-entropy, 5 sites of 2 classes, {job}",
                    accuracy(es.load(folder / "0")["data"]),
                    f"{pushes:.0f} pushes a site",
                )
            )
    table("Real workers", ["run", "accuracy", ""], lines)


def rates(*arrays):
    features, labels, test_features, test_labels = map(torch.from_numpy, arrays)
    shuffled, lines = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)), []
    for rate in (1e-4, 3e-4, 1e-3, 3e-3, 1e-2):
        heads = [
            stream(features, labels, order, 0, rate, correction)[0]
            for order in (shuffled, labels.argsort(stable=True))
            for correction in (None, {})
        ]
        lines.append(
            [
                rate,
                *(
                    f"{(h(test_features).argmax(1) == test_labels).float().mean():.1%}"
                    for h in heads
                ),
            ]
        )
    table(
        "One pass",
        ["learning rate", "shuffled: Adam", "with correction", "sorted: Adam", "with correction"],
        lines,
    )


if __name__ == "__main__":
    print(hardware())
    for part in sys.argv[1:] or ["speed", "many", "workers", "rates"]:
        {"speed": speed, "many": many, "workers": workers, "rates": rates}[part](
            *(x.numpy() for x in dataset(data.FASHION, 0))
        )
