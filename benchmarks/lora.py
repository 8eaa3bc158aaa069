"""Reaching a LoRA start on SmolLM2-135M: `attach` and `export_lora`, beside PEFT's own EVA.

EVA reads batches until it has converged, and `attach` is given the same ones. Each is timed from
a bare model to one that is ready to train, less a bare model's time on those batches. All take
turns at each batch, so a change in the machine's speed meets them alike.

It uses the first three blocks, since each costs the same. `python -m benchmarks.lora 30` uses all.
"""

import copy
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np
import peft
import torch
from transformers import AutoModel, AutoTokenizer

import eigenstream as es
from benchmarks import data
from benchmarks.timing import duration, hardware, keep, table

MODEL, RANK, TOKENS = "HuggingFaceTB/SmolLM2-135M", 16, 131_072
SAME_INPUT = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def shuffled_batches():
    """Of 1,024 tokens, in passages from four kinds of text."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenizer(text, verbose=False).input_ids[: TOKENS // 4] for text in data.texts()]
    passages = torch.cat([torch.tensor(ids) for ids in texts]).view(-1, 128)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": ids} for ids in passages[order].split(8)]


class Stopwatch(Counter):
    @contextmanager
    def __call__(self, name):
        began = time.perf_counter()
        yield
        self[name] += time.perf_counter() - began


def covariances(model, batches):
    """Of each distinct input of a linear layer, in float64, with its spectrum."""
    model, sums = copy.deepcopy(model), {}

    def add(name, _, inputs):
        rows = torch.nn.functional.pad(inputs[0].flatten(0, 1).double(), (0, 1), value=1).numpy()
        sums[name] = sums.get(name, 0) + rows.T @ rows

    for name, module in model.named_modules():
        if name.endswith("_proj") and name.split(".")[-1] not in SAME_INPUT:
            module.register_forward_pre_hook(partial(add, name))
    for batch in batches:
        model(**batch)
    centred = {
        n: s[:-1, :-1] - np.outer(s[-1, :-1], s[-1, :-1]) / s[-1, -1] for n, s in sums.items()
    }
    return {name: (matrix, np.linalg.eigvalsh(matrix)) for name, matrix in centred.items()}


def excesses(adapted, truths):
    """Of each layer's A matrix, at the rank that it was given."""
    for name, layer in adapted.get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            parent, _, own = name.rpartition(".")
            truth = truths[f"{parent}.{SAME_INPUT.get(own, own)}"]
            yield data.excess_residual(layer.lora_A["default"].weight.detach(), *truth)


def contest(model, batches, rho):
    """Each layer may take up to `rho` times the mean rank."""
    theirs, ours, clock, read = copy.deepcopy(model), copy.deepcopy(model), Stopwatch(), []
    config = partial(peft.LoraConfig, r=RANK, target_modules="all-linear")

    def forward(adapted, batch):
        adapted(**batch)
        with clock("others"):
            with clock("bare" if read else "bare, once more"):
                model(**batch)
            if read:  # EVA runs the first batch twice, to find the layers that share an input
                with clock("attach"):
                    ours(**batch)
        read.append(batch)

    with clock("attach"):
        tap = es.attach(ours, "**.*_proj", rho * RANK, on="input")
    with tap, clock("EVA"):
        eva = config(init_lora_weights="eva", eva_config=peft.EvaConfig(rho=rho))
        theirs = peft.get_peft_model(theirs, eva, low_cpu_mem_usage=True)
        peft.initialize_lora_eva_weights(
            theirs, batches, forward_fn=forward, show_progress_bar=False
        )
    with tempfile.TemporaryDirectory() as folder, clock("attach"):
        result = tap.result()
        ranks = es.choose_ranks(result, RANK * len(result))
        es.export_lora(result, ours, folder, rank=ranks, config=config())
        ours = peft.PeftModel.from_pretrained(ours, folder, is_trainable=True)

    truths = covariances(model, read[1:])
    eva_seconds = clock["EVA"] - clock["others"] - clock["bare, once more"]
    return [
        {
            "method": method,
            "rho": rho,
            "tokens": sum(batch["input_ids"].numel() for batch in read[1:]),
            "model": clock["bare"],
            "added": seconds - clock["bare"],
            "excesses": list(excesses(adapted, truths)),
        }
        for method, seconds, adapted in (
            ("EVA", eva_seconds, theirs),
            ("attach", clock["attach"], ours),
        )
    ]


@torch.no_grad()
def main(blocks=3):
    print(f"{hardware()}; peft {peft.__version__}")
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    model.layers, batches = model.layers[:blocks], shuffled_batches()
    model(**batches[0])
    keep("lora", runs := [run for rho in (1, 2) for run in contest(model, batches, rho)])
    table(
        f"A LoRA start for every linear layer in {blocks} blocks of SmolLM2-135M",
        ["ranks", "", "tokens", "the model's time", "added", "mean excess", "worst excess"],
        [
            (
                f"{RANK} each" if run["rho"] == 1 else f"{RANK} on average",
                run["method"],
                f"{run['tokens']:,}",
                duration(run["model"]),
                duration(run["added"]),
                f"{np.mean(run['excesses']):.2g}",
                f"{max(run['excesses']):.2g}",
            )
            for run in runs
        ],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
