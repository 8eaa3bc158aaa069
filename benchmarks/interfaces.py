"""Each interface, on jobs long enough to notice, beside what its user would otherwise call."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn import decomposition, linear_model
from torch import nn

import eigenstream as es
from benchmarks import data
from benchmarks.timing import duration, hardware, race, table
from eigenstream.core.devices import CPU, fast_bfloat16

# What a user would write instead of `eigenstream fit` and `eigenstream transform`.
LOADERS = {
    "npy": "x = np.load(path)",
    "parquet": "import pyarrow.parquet as p; c = p.read_table(path)['x'].combine_chunks(); "
    "x = c.flatten().to_numpy().reshape(len(c), -1)",
}
SCRIPT = "import sys, pickle, numpy as np, sklearn.decomposition as d; path = sys.argv[1]; {}; {}"
FIT = "pickle.dump(d.PCA({}).fit(x), open('peer', 'wb'))"
TRANSFORM = "np.save('codes.npy', pickle.load(open('peer', 'rb')).transform(x))"


def compare(name, ours, other_name, other, rounds=5):
    timings = race({"ours": ours, "other": other}, rounds)
    mine, theirs = (timing.seconds for timing in timings.values())
    return name, duration(mine), other_name, duration(theirs), f"{theirs / mine:.2f}×"


def size(rows):
    return f"{len(rows):,}×{rows.shape[1]}"


def commands(rows, rank, forms):
    with tempfile.TemporaryDirectory() as folder:

        def python(*arguments):
            command = [sys.executable, *map(str, arguments)]
            return partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)

        for form in forms:
            path = Path(folder, f"rows.{form}")
            if form == "parquet":
                vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
                pq.write_table(pa.table({"x": vectors}), path)
            else:
                np.save(path, rows)
            ours = python("-m", "eigenstream", "fit", path, "--rank", rank, "--out", "ours")
            script = python("-c", SCRIPT.format(LOADERS[form], FIT.format(rank)), path)
            yield compare(
                f"`fit` {form}, {size(rows)}", ours, "scikit-learn script", script, rounds=3
            )
            if form == "npy":
                ours = python("-m", "eigenstream", "transform", "ours", path, "--out", "codes.npy")
                script = python("-c", SCRIPT.format(LOADERS[form], TRANSFORM), path)
                yield compare(
                    f"`transform` npy, {size(rows)}", ours, "scikit-learn script", script, rounds=3
                )


def fitted(rows, rank, note=""):
    ours, theirs = es.PCA(rank), decomposition.PCA(rank)
    both = [partial(pca.fit, rows) for pca in (ours, theirs)]
    return compare(f"`PCA.fit`, {size(rows)}{note}", both[0], "scikit-learn", both[1])


def transformed(rows, rank):
    both = [
        partial(pca.fit(rows).transform, rows) for pca in (es.PCA(rank), decomposition.PCA(rank))
    ]
    return compare(f"`PCA.transform`, {size(rows)}", both[0], "scikit-learn", both[1])


def estimator(rows, rank):
    yield fitted(rows.astype(np.float64), rank, ", float64")
    yield fitted(pd.DataFrame(rows), rank, ", data frame")
    yield fitted(rows, None, ", every component")


def repeat(call, batches):
    for batch in batches:
        call(batch)


def streams(rows, rank):
    """All the batches, and the final solve."""
    model = nn.Sequential(nn.Identity())
    for count in (32, 8192):
        batches = np.split(rows, len(rows) // count)
        tensors = list(map(torch.from_numpy, batches))

        def ours(batches=batches):
            repeat((pca := es.PCA(rank)).partial_fit, batches)
            return pca.components_

        def incremental(batches=batches):
            repeat(decomposition.IncrementalPCA(rank).partial_fit(rows[:rank]).partial_fit, batches)

        def attached(tensors=tensors):
            with es.attach(model, "0", rank) as tap:
                repeat(model, tensors)
            return tap.result()

        def summed(tensors=tensors, *, narrow=False):
            total, scatter = torch.zeros(rows.shape[1]), torch.zeros(rows.shape[1], rows.shape[1])

            def hook(_, __, out):
                total.add_(out.sum(0))
                if narrow:
                    out = out.bfloat16()
                    scatter.add_(out.T @ out)
                else:
                    scatter.addmm_(out.T, out)

            with model[0].register_forward_hook(hook):
                repeat(model, tensors)
            return torch.linalg.eigh(scatter)

        shape = f"{size(rows)} by {count:,}"
        yield compare(f"`partial_fit`, {shape}", ours, "IncrementalPCA", incremental, rounds=2)
        yield compare(f"`attach`, {shape}", attached, "XᵀX in a hook", summed)
        if fast_bfloat16(CPU):
            narrow = partial(summed, narrow=True)
            yield compare(f"`attach`, {shape}", attached, "bfloat16 XᵀX in a hook", narrow)


def heads():
    """`benchmarks.heads` times `fit` on the usual shapes."""
    pixels, labels = (part[:16_384] for part in data.images())
    wide = data.relu_features(pixels[:600], 3000)
    ours, theirs = es.MemoryClassifier(), linear_model.RidgeClassifierCV()
    both = [partial(head.fit, wide, labels[:600]) for head in (ours, theirs)]
    yield compare(f"head `fit`, {size(wide)}", both[0], "RidgeClassifierCV", both[1])
    rows = data.relu_features(pixels)
    for count in (32, 8192):
        batches = [slice(i, i + count) for i in range(0, len(rows), count)]

        def learn(kind, batches=batches):
            head = kind()
            for own in batches:
                head.partial_fit(rows[own], labels[own], classes=np.arange(10))
            return head.coef_

        both = [partial(learn, k) for k in (es.MemoryClassifier, linear_model.SGDClassifier)]
        name = f"head `partial_fit`, {size(rows)} by {count:,}"
        yield compare(name, both[0], "SGDClassifier", both[1], rounds=3)


def main(picks):
    print(hardware())
    usual = data.gpt2(768)

    def long():
        rows = np.tile(usual, (10, 1))
        return [*commands(rows, 32, ["npy", "parquet"]), fitted(rows, 32), transformed(rows, 32)]

    sections = {
        "small": lambda: commands(data.power_law(1000, 64), 8, ["npy"]),
        "long": long,
        "estimator": lambda: estimator(usual, 32),
        "streams": lambda: streams(usual[:32_768], 32),
        "heads": heads,
    }
    lines = [line for name in picks or sections for line in sections[name]()]
    table("Interfaces", ["call", "time", "instead of", "its time", "speed-up"], lines)


if __name__ == "__main__":
    main(sys.argv[1:])
