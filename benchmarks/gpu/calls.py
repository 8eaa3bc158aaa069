"""The other public calls, each beside what a user would write in torch. They have no targets."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import eigenstream as es
from benchmarks.gpu.common import CUDA, Scatter, power_law, race
from benchmarks.gpu.hooks import Stack
from benchmarks.timing import duration, table

CLASSES = 10


def subspaces(sizes):
    rows, rank = power_law(sizes.rows, sizes.width, torch.bfloat16), sizes.rank
    pca, batches = es.PCA(rank).fit(rows), rows.split(sizes.tokens)

    def streamed():
        ours = es.PCA(rank)
        for batch in batches:
            ours.partial_fit(batch)
        return ours.components_

    def summed():
        scatter = Scatter(sizes.width, torch.float32)
        for batch in batches:
            scatter.add(batch)
        return scatter.components(rank)

    shape = f"{sizes.rows:,}×{sizes.width} in bfloat16"
    yield f"`PCA.partial_fit`, {shape}", streamed, "XᵀX in bfloat16, `eigh`", summed
    yield (
        f"`PCA.transform`, {shape}",
        lambda: pca.transform(rows),
        "(X − μ)·Wᵀ in float32",
        lambda: (rows - pca.mean_) @ pca.components_.T,
    )


def labelled(count, width):
    features = power_law(count, width, torch.float32)
    scores = (features / features.std(0)) @ torch.randn(width, CLASSES, device=CUDA)
    return features, (scores + scores.std() * torch.randn_like(scores) / 2).argmax(1)


def heads(sizes):
    features, labels = labelled(sizes.rows // 4, sizes.width // 4)

    def ridge():
        centred = features.double() - features.double().mean(0)
        values, vectors = torch.linalg.eigh(centred.T @ centred)
        return vectors / (values + 1) @ (vectors.T @ (centred.T @ one_hot(labels).double()))

    def lbfgs():
        head = nn.Linear(features.shape[1], CLASSES, device=CUDA)
        optimiser = torch.optim.LBFGS(
            head.parameters(), max_iter=sizes.steps, line_search_fn="strong_wolfe"
        )

        def loss():
            optimiser.zero_grad()
            (value := cross_entropy(head(features), labels)).backward()
            return value

        return optimiser.step(loss)

    def ours(loss):
        return lambda: es.MemoryClassifier(loss).fit(features, labels).coef_

    shape = "{:,}×{}".format(*features.shape)
    yield f"`MemoryClassifier.fit`, {shape}", ours("squared"), "one ridge in float64", ridge
    yield (
        "The same with cross-entropy",
        ours("cross-entropy"),
        f"L-BFGS, {sizes.steps} steps",
        lbfgs,
    )


def small_model(sizes):
    """Blocks of GPT-2's size, which a card runs about as fast as the host can ask for them."""
    width, batches = min(sizes.width, 768), max(sizes.batches // 2, 2)
    small = replace(sizes, width=width, mlp_width=8 * width // 3, batches=batches)
    stack = Stack(replace(small, blocks=3 * sizes.blocks))

    @torch.no_grad()
    def attached():
        with es.attach(stack.model, "layers.*", sizes.rank // 2) as tap:
            stack.run()
        return tap.result()

    @torch.no_grad()
    def probed():
        with es.probe(stack.model, "layers.*") as probes:
            for ids, mask, _ in stack.batches:
                with probes.targets(ids % CLASSES):
                    stack.model(input_ids=ids, attention_mask=mask)
        return probes.result()

    bare = "the model alone", torch.no_grad()(stack.run)
    shape = f"{3 * sizes.blocks} blocks of width {width}, {batches} batches"
    yield f"`attach` and its result, {shape}", attached, *bare
    yield "`probe` and its result, on the same", probed, *bare


def calls(sizes):
    lines = []
    for part in (subspaces, heads, small_model):
        for name, ours, peer, theirs in part(sizes):
            own, other = (
                t.seconds for t in race({name: ours, peer: theirs}, sizes.rounds).values()
            )
            lines.append((name, duration(own), peer, duration(other), f"{other / own:.2f}×"))
    table("Other calls", ["call", "time", "beside", "time", "speed-up"], lines)
