"""Token probes on all of GPT-2's blocks, against saving activations for `RidgeClassifierCV`.

Usage: python -m benchmarks.probes [--tokens N]

A token's label is the kind of token that follows it. Each contender runs in a process of its own.
"""

import argparse
import math
import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifierCV
from transformers import AutoModel, AutoTokenizer

import eigenstream as es
from benchmarks import data
from benchmarks.timing import duration, hardware, keep, race, table

BATCH, LENGTH, BLOCKS = 8, 256, 12
ROWS = BATCH * (LENGTH - 1)  # in a batch, as both contenders leave out each passage's first token
# A word, a capitalised word, the rest of a word, a number, white space, and anything else.
KINDS = r" [a-z].*", r" ?[A-Z].*", r"[a-z].*", r" ?[0-9].*", r"\s+", r"(?s).*"


def batches():
    """Token ids and labels, from passages of four kinds of text in a random order."""
    tokenizer = AutoTokenizer.from_pretrained(data.GPT2)
    words = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    kinds = [next(n for n, kind in enumerate(KINDS) if re.fullmatch(kind, word)) for word in words]
    texts = (torch.tensor(tokenizer(text, verbose=False).input_ids) for text in data.texts())
    passages = torch.cat([ids.unfold(0, LENGTH + 1, LENGTH + 1) for ids in texts]).numpy()
    passages = np.random.default_rng(0).permutation(passages)[: len(passages) // BATCH * BATCH]
    return [
        (ids[:, :-1], np.array(kinds)[ids[:, 1:]])
        for ids in passages.reshape(-1, BATCH, LENGTH + 1)
    ]


class Model:
    """GPT-2, which times its own blocks. Hooks that go on later run outside those times."""

    def __init__(self, blocks):
        self.body = AutoModel.from_pretrained(data.GPT2).eval()
        self.body.h, self.own = self.body.h[:blocks], []
        for block in self.body.h:
            block.forward = self._timed(block.forward)
        for weight in self.body.parameters():
            weight.data = weight.data.clone()  # or the file's pages would come in during a run

    def __call__(self, ids):
        self.own.append(0.0)
        self.body(torch.from_numpy(ids), use_cache=False)

    def seconds(self):
        """Its own. A probe traces the first forward's blocks, which is not the model's doing."""
        first, *rest = self.own
        return min(first, statistics.median(rest or [first])) + sum(rest)

    @contextmanager
    def showing(self, see):
        """`see` gets each block's number and its rows."""

        def hook(number):
            return lambda _, __, output: see(number, output[:, 1:].flatten(0, 1).numpy())

        handles = [block.register_forward_hook(hook(n)) for n, block in enumerate(self.body.h)]
        yield
        for handle in handles:
            handle.remove()

    def _timed(self, forward):
        def timed(*args, **kwargs):
            began = time.perf_counter()
            output = forward(*args, **kwargs)
            self.own[-1] += time.perf_counter() - began
            return output

        return timed


def bare(model, train):
    """Over as many batches as the others, since the allocator's peak creeps up."""
    for ids, _ in train:
        model(ids)
    return list


def probes(model, train):
    """Runs the model, and returns what then gives a classifier for each block. So does `saved`."""
    with es.probe(model.body, "h.*", skip_first=1) as found:
        for ids, labels in train:
            with found.targets(labels):
                model(ids)
    return lambda: list(found.result().values())


def saved(model, train):
    shape = len(model.body.h), len(train), ROWS, model.body.config.hidden_size
    store = np.empty(shape, np.float32)
    for place, (ids, _) in enumerate(train):
        with model.showing(lambda block, rows, at=place: np.copyto(store[block, at], rows)):
            model(ids)
    labels = labels_of(train)
    return lambda: [
        RidgeClassifierCV().fit(rows.reshape(len(labels), -1), labels) for rows in store
    ]


def labels_of(some):
    return np.concatenate([labels[:, 1:].ravel() for _, labels in some])


@torch.inference_mode()
def measure(contender, blocks, train, test):
    model, figures = Model(blocks), {}

    def run():
        began = time.perf_counter()
        fit = contender(model, train)
        figures["model"], passed = model.seconds(), time.perf_counter()
        classifiers = fit()
        figures["hooks"] = passed - began - figures["model"]
        figures["fit"] = time.perf_counter() - passed
        return classifiers

    timing = race({"run": run}, rounds=0)["run"]
    guesses = [[] for _ in timing.value]
    with model.showing(lambda n, rows: guesses[n].append(timing.value[n].predict(rows))):
        for ids, _ in test:
            model(ids)
    accuracy = [float((np.concatenate(own) == labels_of(test)).mean()) for own in guesses if own]
    scores = [getattr(each, "validation_score", None) for each in timing.value]
    return figures | {"peak": timing.peak, "accuracy": accuracy, "scores": scores}


def apart(contender, blocks, train, test=()):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, contender, blocks, train, test).result()


def compare(train, test):
    own = apart(bare, BLOCKS, train)["peak"]
    ours, theirs = (apart(contender, BLOCKS, train, test) for contender in (probes, saved))
    majority = np.bincount(labels_of(test)).max() / (len(test) * ROWS)
    table(
        f"Accuracy on {len(test) * ROWS:,} held-out tokens, after {len(train) * ROWS:,}. "
        f"The commonest of {len(KINDS)} classes is {majority:.1%} of them.",
        ["Block", "es.probe", "RidgeClassifierCV()", "Points ahead", "validation_score"],
        [
            [n, f"{a:.2%}", f"{b:.2%}", f"{100 * (a - b):+.2f}", score and f"{score:.2%}"]
            for n, (a, b, score) in enumerate(
                zip(ours["accuracy"], theirs["accuracy"], ours["scores"], strict=True)
            )
        ],
    )
    costs = [(x["hooks"], x["fit"], x["hooks"] + x["fit"], x["peak"] - own) for x in (ours, theirs)]
    table(
        f"Beyond the model's own {duration(ours['model'])} and {megabytes(own)}",
        ["", "During the pass", "After it", "In all", "Peak memory"],
        [
            [name, *map(duration, seconds), megabytes(peak)]
            for name, (*seconds, peak) in zip(["es.probe", "Save, then fit"], costs, strict=True)
        ],
    )
    speed, share = costs[1][2] / costs[0][2], costs[0][3] / costs[1][3]
    print(f"\nes.probe is {speed:.1f}× as fast, in {share:.1%} of the memory.")
    return {"model's peak": own, "probes": ours, "saved": theirs}


def growth(every, count):
    # glibc then returns each large block at once. That is slower, but a peak varies far less.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 17)
    own = apart(bare, 1, every[:count])["peak"]
    peaks = {
        n * ROWS: apart(probes, 1, list(islice(cycle(every), n)))["peak"] - own
        for n in (count, 10 * count)
    }
    table(
        f"On GPT-2 cut to its first block. The text repeats after {len(every) * ROWS:,} tokens.",
        ["Tokens", "es.probe's peak memory beyond the model's own"],
        [[f"{tokens:,}", megabytes(peak)] for tokens, peak in peaks.items()],
    )
    return peaks


def megabytes(size):
    return f"{size / 1e6:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=100_000, help="to train on, at least")
    count, every = math.ceil(parser.parse_args().tokens / ROWS), batches()
    if count + (held_out := math.ceil(count / 5)) > len(every):
        parser.error(f"the text has only {len(every) * ROWS:,} tokens, for training and testing")
    print(hardware())
    figures = compare(every[:count], every[-held_out:])
    keep("probes", figures | {"growth": growth(every, count)})


if __name__ == "__main__":
    main()
