"""A probe on a pretrained model's wide features: a subspace first, then a head on its codes.

    python examples/probe_on_subspace.py A.txt B.txt ...

Each file is one class. The head sees the classes one after another, and forgets none.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import eigenstream as es

NAME, LAYER = "distilbert/distilgpt2", "h.2.mlp.act"
model, tokenizer = AutoModel.from_pretrained(NAME).eval(), AutoTokenizer.from_pretrained(NAME)
outputs = []
model.get_submodule(LAYER).register_forward_hook(lambda _, __, output: outputs.append(output))


def features(passages: torch.Tensor) -> torch.Tensor:
    """The mean of 3,072 activations over each passage."""
    model(passages)
    return outputs.pop()[:, 1:].mean(1)


train, test = {}, {}
for path in map(Path, sys.argv[1:]):
    ids = tokenizer(path.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids
    train[path.stem], test[path.stem] = ids[0].unfold(0, 32, 32)[:256].chunk(2)

with torch.inference_mode():
    with es.attach(model, LAYER, rank=128, skip_first=1) as tap:
        seen = {label: features(passages) for label, passages in train.items()}
    probe = es.MemoryClassifier(subspace=tap.result()[LAYER])
    for label, rows in seen.items():
        probe.partial_fit(rows, [label] * len(rows))
    for label, passages in test.items():
        print(f"{label}: {(probe.predict(features(passages)) == label).mean():.0%} right")
