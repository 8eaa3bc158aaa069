"""Compress GPT-2's keys and values head by head, and report perplexity against rank.

python examples/compress_kv.py TEXT_FILE
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import eigenstream as es

NAME = "openai-community/gpt2"
model = AutoModelForCausalLM.from_pretrained(NAME).eval()
text = Path(sys.argv[1]).read_text(encoding="utf-8")
ids = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids[0]
sequences = ids.unfold(0, 256, 256)[:40]
held_out = torch.arange(len(sequences)) % 5 == 0


def perplexity() -> float:
    return float(model(sequences[held_out], labels=sequences[held_out]).loss.exp())


with torch.inference_mode():
    # GPT-2 computes queries, keys and values in one layer. The queries are left alone.
    keys_and_values = es.Layer("h.*.attn.c_attn", parts=(None, "k", "v"), head_width=64)
    with es.attach(model, keys_and_values, rank=64, skip_first=1) as tap:
        for batch in sequences[~held_out].split(4):
            model.transformer(batch)
    result = tap.result()

    print(f"uncompressed: perplexity {perplexity():.1f}")
    for rank in (56, 48, 32, 16):
        with es.apply(model, result, rank=rank):
            print(f"rank {rank} of 64: perplexity {perplexity():.1f}")
