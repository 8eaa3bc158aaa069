"""How well each layer of a model tells some files' lines apart, from one pass over them.

    python examples/probe_layers.py A.txt B.txt ...

Each file is one class, and gives up to 500 lines of five words or more.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import eigenstream as es

NAME = "sentence-transformers/all-MiniLM-L6-v2"
model, tokenizer = AutoModel.from_pretrained(NAME).eval(), AutoTokenizer.from_pretrained(NAME)

lines, labels = [], []
for path in map(Path, sys.argv[1:]):
    own = [line for line in path.read_text(encoding="utf-8").splitlines() if len(line.split()) > 4]
    lines += own[:500]
    labels += [path.stem] * len(own[:500])

layers = ["embeddings", "encoder.layer.*"]
with torch.inference_mode(), es.probe(model, layers, pool="mean") as probes:
    for batch in (slice(start, start + 32) for start in range(0, len(lines), 32)):
        with probes.targets(labels[batch]):
            model(**tokenizer(lines[batch], padding=True, truncation=True, return_tensors="pt"))

for name, head in probes.result().items():
    print(f"{name}: {head.validation_score:.1%}, against {head.majority_share:.1%} by majority")
