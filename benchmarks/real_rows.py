"""The accuracy of `fit` and `attach` on real rows, on CUDA if there is any and else on the CPU.

python -m tests.standin -m benchmarks.real_rows
"""

import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import eigenstream as es
from benchmarks import data
from benchmarks.timing import table

MODEL, LAYERS = "distilbert/distilgpt2", ["h.3", "h.3.mlp.act"]


def excess(subspace, rows):
    covariance = data.covariance(rows)
    assert subspace.count == len(rows)
    return data.excess_residual(subspace.components, covariance, np.linalg.eigvalsh(covariance))


def images():
    pixels, labels = data.images()
    rows = pixels[labels.argsort(kind="stable")]
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "rows.npy"), rows)
        flags = [path, "--rank", "32", "--workers", "2", "--out", out := Path(folder, "out")]
        subprocess.run([sys.executable, "-m", "eigenstream", "fit", *flags], check=True)
        yield "`fit --workers 2`, Fashion-MNIST by class, k=32", excess(es.load(out)["data"], rows)


@torch.no_grad()
def text(device):
    """Four unlike kinds of text, one after another, in padded batches."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    tokenizer.pad_token, model = tokenizer.eos_token, model.to(device)
    lengths = np.random.default_rng(0).integers(300, 1100, 64).cumsum()
    pieces = [kind[a:b] for kind in data.texts() for a, b in pairwise(lengths[:33])]
    seen = {name: [] for name in LAYERS}
    for name in LAYERS:
        model.get_submodule(name).register_forward_hook(
            lambda _, __, out, name=name: seen[name].append(out[batch.attention_mask > 0].cpu())
        )
    with es.attach(model, LAYERS, 64) as tap:
        for start in range(0, len(pieces), 8):
            options = {
                "padding": True,
                "truncation": True,
                "max_length": 256,
                "return_tensors": "pt",
            }
            batch = tokenizer(pieces[start : start + 8], **options).to(device)
            model(**batch, use_cache=False)
    for name, subspace in tap.result().items():
        rows = torch.cat(seen[name]).numpy()
        yield (
            f"`attach`, DistilGPT-2 {name}, {len(rows):,}×{rows.shape[1]}, k=64",
            excess(subspace, rows),
        )


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lines = [(name, f"{found:.5f}") for name, found in (*images(), *text(device))]
    table(f"On {device}", ["job", "excess residual"], lines)
