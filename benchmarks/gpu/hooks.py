"""What `attach` adds to a model, beside a hook that sums XᵀX."""

import statistics
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from transformers import AutoModel, LlamaConfig

import eigenstream as es
from benchmarks.gpu.common import CUDA, Figure, Scatter, judge, race, span, timed
from benchmarks.timing import duration, table

SEQUENCES, BARE, ATTACH = 8, "no hooks", "`attach`"
HOOKS = {"XᵀX into float32": torch.float32, "XᵀX into bfloat16": torch.bfloat16}


class Stack:
    """Random Llama blocks in bfloat16, and padded batches of tokens that follow Zipf's law."""

    def __init__(self, sizes):
        config = LlamaConfig(
            vocab_size=sizes.vocabulary,
            hidden_size=sizes.width,
            intermediate_size=sizes.mlp_width,
            num_hidden_layers=sizes.blocks,
            num_attention_heads=32,
            num_key_value_heads=8,
            use_cache=False,
        )
        with CUDA:
            self.model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        length, chances = sizes.tokens // SEQUENCES, 1 / torch.arange(1, sizes.vocabulary + 1)
        self.batches, self.kept = [], None
        for _ in range(sizes.batches):
            ids = chances.multinomial(sizes.tokens, replacement=True).view(SEQUENCES, length)
            mask = torch.arange(length) < torch.randint(3 * length // 4, length + 1, (SEQUENCES, 1))
            kept = mask.flatten().nonzero()[:, 0]  # as a loader would, so that no peer's hook waits
            self.batches.append([part.to(CUDA) for part in (ids, mask.long(), kept)])

    def forwards(self):
        for ids, mask, kept in self.batches:
            self.kept = kept
            yield self.model(input_ids=ids, attention_mask=mask)

    def run(self):
        for _ in self.forwards():
            pass

    @contextmanager
    def watching(self, on, sinks):
        """Within the block, give each named module's rows to its sink, less the padding."""

        def hook(sink, _, inputs, output):
            rows = inputs[0] if on == "input" else output
            sink(rows.flatten(0, 1).index_select(0, self.kept))

        with ExitStack() as hooks:
            for name, sink in sinks.items():
                module = self.model.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(partial(hook, sink)))
            yield

    def rows_at(self, name, on):
        seen = []
        with self.watching(on, {name: seen.append}):
            for _ in self.forwards():
                yield seen.pop()


def watched(stack, sizes, glob, on, width, most):
    """Each run is a whole job, from new hooks to the last batch. The solve is timed apart."""
    names = [glob.replace("*", str(block)) for block in range(sizes.blocks)]
    tokens = sum(len(kept) for *_, kept in stack.batches)

    def attached():
        with es.attach(stack.model, glob, sizes.rank, on=on) as tap:
            stack.run()
        assert list(tap.counts.values()) == [tokens] * sizes.blocks
        return tap

    def summed(dtype):
        sums = {name: Scatter(width, dtype) for name in names}
        with stack.watching(on, {name: scatter.add for name, scatter in sums.items()}):
            stack.run()
        return sums[names[-1]]

    peers = {name: partial(summed, dtype) for name, dtype in HOOKS.items()}
    timings = race({BARE: stack.run, ATTACH: attached, **peers}, sizes.rounds)
    bare, excess = timings.pop(BARE), judge(stack.rows_at(names[-1], on))
    lines, costs = [(BARE, duration(bare.seconds), span(bare), "", "", "", "")], {}
    for name, timing in timings.items():
        pairs = zip(timing.runs, bare.runs, strict=True)
        costs[name] = statistics.median(hooked - alone for hooked, alone in pairs)
        if name == ATTACH:
            seconds, result = timed(timing.value.result)
            seconds, basis = seconds / sizes.blocks, list(result.values())[-1].components
        else:
            seconds, basis = timed(partial(timing.value.components, sizes.rank))
        each = f"{costs[name] / sizes.blocks / sizes.batches * 1e6:,.0f} µs"
        figures = f"{costs[name] / bare.seconds:+.1%}", each, duration(seconds), excess(basis)
        lines.append((name, duration(timing.seconds), span(timing), *figures))
    title = f"{tokens:,} tokens in {sizes.batches} batches, the {on} of {glob}, d={width:,}"
    headings = ["added", "a layer and batch", "a layer's solve", "last layer's excess"]
    table(f"{title}, k={sizes.rank}", ["", "time", "range", *headings], lines)
    ours, theirs = costs.pop(ATTACH), min(costs.values())
    found = f"{ours / theirs:.2f}×" if theirs > 0 else "lost in the noise"
    name = f"{ATTACH} at d={width:,}, over the faster XᵀX hook's cost"
    return Figure(name, found, f"at most {most:.2f}×", theirs > 0 and ours <= most * theirs)


@torch.no_grad()
def attach(sizes):
    stack = Stack(sizes)
    yield watched(stack, sizes, "layers.*", "output", sizes.width, 1)
    yield watched(stack, sizes, "layers.*.mlp.down_proj", "input", sizes.mlp_width, 1 / 3)
