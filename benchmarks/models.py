"""`attach` on GPT-2: its accuracy on padded batches, and what it adds to a forward pass."""

import contextlib
import copy
import sys
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import eigenstream as es
from benchmarks import data
from benchmarks.timing import duration, hardware, race, table
from eigenstream.core.devices import CPU, fast_bfloat16

RANK = 64


def padded_batches(tokens):
    """Shuffled passages of 32 to 256 tokens, from four kinds of text."""
    tokenizer, chance, passages = (
        AutoTokenizer.from_pretrained(data.GPT2),
        np.random.default_rng(0),
        [],
    )
    tokenizer.pad_token = tokenizer.eos_token
    for text in data.texts():
        ids, ends = (
            tokenizer(text, verbose=False).input_ids[: tokens // 4],
            chance.integers(32, 257, tokens).cumsum(),
        )
        passages += [part.tolist() for part in np.split(np.array(ids), ends[ends < len(ids) - 1])]
    chance.shuffle(passages)
    groups = (passages[start : start + 8] for start in range(0, len(passages), 8))
    return [tokenizer.pad({"input_ids": group}, return_tensors="pt") for group in groups]


def perplexity(model, batches):
    total = count = 0
    for batch in batches:
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        scored = int((labels[:, 1:] >= 0).sum())
        total, count = total + float(model(**batch, labels=labels).loss) * scored, count + scored
    return np.exp(total / count)


def accuracy(model):
    batches = padded_batches(108_000)
    batches, held_out = batches[:-6], batches[-6:]
    blocks, sums, mask = model.transformer.h, {}, None

    def add(block, _, output):
        rows = (output[0] if isinstance(output, tuple) else output)[mask].double()
        rows = torch.nn.functional.pad(rows, (0, 1), value=1)
        sums[block] = sums.get(block, 0) + rows.T @ rows

    with contextlib.ExitStack() as stack:
        taps = [
            stack.enter_context(es.attach(model, "h.*", RANK, method=m))
            for m in ("sketch", "exact")
        ]
        layers = es.Layer("h.*.attn.c_attn", parts=(None, "k", "v"), head_width=64)
        taps += [
            stack.enter_context(es.attach(model, layers, 32, method=m)) for m in ("sketch", "exact")
        ]
        for block in blocks:
            stack.enter_context(block.register_forward_hook(add))
        for batch in batches:
            mask = batch.attention_mask > 0
            model.transformer(**batch)
    results, excesses = [tap.result() for tap in taps], []
    for block, found in zip(blocks, results[0].values(), strict=True):
        moments = sums[block].numpy()
        assert found.count == moments[-1, -1] == sum(int(b.attention_mask.sum()) for b in batches)
        covariance = moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1]) / found.count
        excesses.append(
            data.excess_residual(found.components, covariance, np.linalg.eigvalsh(covariance))
        )
    print(
        f"\n{found.count:,} tokens, counted exactly; excess residual by block:",
        np.round(excesses, 5),
    )

    def under(result, names):
        with es.apply(model, es.Result({name: result[name] for name in names}, result.layers)):
            return perplexity(model, held_out)

    lines = []
    for name, pair, names in (
        ("block 6's output, k=64", results[:2], ["transformer.h.6"]),
        ("every block's output, k=64", results[:2], list(results[0])),
        ("every head's keys and values, k=32", results[2:], list(results[2])),
    ):
        sketch, exact = (under(result, names) for result in pair)
        lines.append((name, f"{sketch:.1f}", f"{exact:.1f}", f"{sketch / exact - 1:+.1%}"))
    title = f"Perplexity under apply ({perplexity(model, held_out):.1f} without)"
    table(title, ["reconstructed", "sketch", "exact", "difference"], lines)


def floats_held(value, seen):
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        seen[storage.data_ptr()] = storage.nbytes() // 4
    elif isinstance(value, tuple | list | dict) or hasattr(value, "__dict__"):
        parts = (
            value
            if isinstance(value, tuple | list)
            else (value if isinstance(value, dict) else vars(value)).values()
        )
        for part in parts:
            floats_held(part, seen)
    return sum(seen.values())


def add_scatter(scatter, products, _, __, out):
    rows = out.flatten(0, 1).to(products)
    if products == scatter.dtype:
        scatter.addmm_(rows.T, rows)
    else:  # only CUDA has one call for this
        scatter += rows.T @ rows


def overhead(model):
    body, ids = (
        model.transformer,
        torch.cat([b.input_ids[b.attention_mask > 0] for b in padded_batches(32_768)]),
    )
    body = copy.deepcopy(body)
    body.h = body.h[:4]  # each block costs the same, and so does each hook
    batches, held = ids[: len(ids) // 1024 * 1024].view(-1, 4, 256), []

    def forward(after=lambda: None):
        for batch in batches:
            body(batch, use_cache=False)
            after()

    def attached():
        with es.attach(body, "h.*.mlp.act", RANK) as tap:
            forward(lambda: held.append(floats_held(tap._streams["h.3.mlp.act"], {})))

    def summed(products, sums=torch.float32):
        with contextlib.ExitStack() as stack:
            for block in body.h:
                add = partial(add_scatter, torch.zeros(3072, 3072, dtype=sums), products)
                stack.enter_context(block.mlp.act.register_forward_hook(add))
            forward()

    peers = {"XᵀX in hooks": partial(summed, torch.float32)}
    if fast_bfloat16(CPU):
        peers["bfloat16 XᵀX, summed in float32"] = partial(summed, torch.bfloat16)
        peers["bfloat16 XᵀX, summed in bfloat16"] = partial(summed, torch.bfloat16, torch.bfloat16)
    timings = race({"no hooks": forward, "attach": attached, **peers}, 1, 150)
    bare = timings["no hooks"].seconds
    lines = [
        (name, duration(t.seconds), f"{t.seconds / bare - 1:+.0%}") for name, t in timings.items()
    ]
    table("32,768 tokens through 4 GPT-2 blocks, watching each MLP", ["", "time", "added"], lines)
    print(f"attach held at most {max(held) / RANK / 3072:.1f}·k·d floats for a layer")


def tracing(model):
    """With one narrow layer watched, so that what is added is the following of positions."""
    lines = []
    for shape in (2, 4), (8, 128):
        ids, mask = torch.zeros(shape, dtype=torch.long), torch.ones(shape, dtype=torch.long)
        mask[0, 2:] = 0
        bare, planned, traced = (copy.deepcopy(model.transformer) for _ in range(3))
        # A layer that never runs, and may be an expert, keeps every call traced.
        traced.expert = torch.nn.Identity()
        layer = es.Layer("ln_f", parts={"first": (0, 8)})
        with es.attach(planned, layer, 1), es.attach(traced, [layer, "expert"], 1):
            models = {"bare": bare, "planned": planned, "traced": traced}
            runs = {name: partial(each, ids, attention_mask=mask) for name, each in models.items()}
            seconds = {name: timing.seconds for name, timing in race(runs, 9, 40).items()}
        lines.append((f"{shape[0]}×{shape[1]}", *map(duration, seconds.values())))
    table("A padded forward of GPT-2", ["batch", "no hooks", "not traced", "traced"], lines)


if __name__ == "__main__":
    print(hardware())
    with torch.inference_mode():
        gpt2 = AutoModelForCausalLM.from_pretrained(data.GPT2).eval()
        for part in sys.argv[1:] or ["accuracy", "overhead", "tracing"]:
            {"accuracy": accuracy, "overhead": overhead, "tracing": tracing}[part](gpt2)
