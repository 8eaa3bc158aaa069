"""`attach`, the server's update and `PCA.fit` on a GPU, each beside its peers and its target."""

import argparse
import platform
import statistics
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import torch
from transformers import AutoModel, LlamaConfig

import eigenstream as es
from benchmarks import data
from benchmarks.timing import Timing, duration, table
from eigenstream.core.accumulator import Batch
from eigenstream.core.devices import has_kernels
from eigenstream.core.method import Contribution
from eigenstream.core.subspace.methods import SummaryRule
from eigenstream.core.subspace.settings import SubspaceOptions
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import StreamSpec
from eigenstream.server.hub import Hub

CUDA = torch.device("cuda", 0)
SEQUENCES, BLOCK_ROWS = 8, 65_536
BARE, ATTACH, FIT = "no hooks", "`attach`", "`PCA.fit`"
HOOKS = {"XᵀX into float32": torch.float32, "XᵀX into bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Sizes:
    """By default those that the targets are for. The blocks are then Llama 3 8B's."""

    rank: int = 64
    width: int = 4096
    mlp_width: int = 14_336
    vocabulary: int = 32_000
    blocks: int = 4
    tokens: int = 8192  # in a batch, padding included
    batches: int = 64
    rows: int = 1 << 20
    workers: tuple[int, ...] = (8, 64)
    updates: int = 256
    rounds: int = 5


SMALL = Sizes(
    rank=4,
    width=256,
    mlp_width=512,
    vocabulary=500,
    blocks=2,
    tokens=512,
    batches=4,
    rows=4096,
    workers=(2,),
    updates=2,
    rounds=1,
)


@dataclass(frozen=True)
class Figure:
    """One measurement, and the target for it on an H100."""

    name: str
    found: str
    target: str
    met: bool


def timed(call):
    """A call's seconds, from an idle device until it is idle again, and its value."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    value = call()
    torch.cuda.synchronize()
    return time.perf_counter() - began, value


def race(contenders, rounds):
    """Run each in turn, after a round that warms them up and is not timed."""
    timings = {name: Timing() for name in contenders}
    for number in range(rounds + 1):
        for name, call in contenders.items():
            timings[name].value = None  # frees its memory for the call
            seconds, timings[name].value = timed(call)
            if number:
                timings[name].runs.append(seconds)
    return timings


def span(timing):
    return f"{duration(min(timing.runs))} to {duration(max(timing.runs))}"


def judge(blocks):
    """A function that gives a basis's excess residual on these rows, from float64 sums."""
    count, total, scatter = 0, 0, 0
    for block in blocks:
        rows = block.double()
        count, total, scatter = count + len(rows), total + rows.sum(0), scatter + rows.T @ rows
    covariance = (scatter - total.outer(total) / count) / count
    truth = covariance.cpu().numpy(), torch.linalg.eigvalsh(covariance).cpu().numpy()
    return lambda basis: f"{max(data.excess_residual(basis.cpu().numpy(), *truth), 0):.5f}"


class Scatter:
    """The peer: the rows' sum, and XᵀX by one product on the tensor cores. It never waits."""

    def __init__(self, width, dtype):
        self.count, self.total = 0, torch.zeros(width, device=CUDA)
        self.matrix = torch.zeros(width, width, dtype=dtype, device=CUDA)

    def add(self, rows):
        self.count += len(rows)
        self.total += rows.sum(0, dtype=torch.float32)
        if rows.dtype == self.matrix.dtype:
            self.matrix.addmm_(rows.T, rows)
        else:
            torch.addmm(self.matrix, rows.T, rows, self.matrix.dtype, out=self.matrix)

    def components(self, rank):
        centred = self.matrix.float().addr(self.total, self.total, alpha=-1 / self.count)
        return torch.linalg.eigh(centred).eigenvectors[:, -rank:].T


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


def power_law(count, width, dtype):
    """Rows like those of `data.power_law`, made on the device."""
    spread = torch.arange(1, width + 1.0, device=CUDA) ** -0.5
    spread[:4] *= 30
    mixing = spread[:, None] * torch.linalg.qr(torch.randn(width, width, device=CUDA)).Q
    rows = torch.empty(count, width, dtype=dtype, device=CUDA)
    for block in rows.split(BLOCK_ROWS):
        block.copy_(torch.randn(block.shape, device=CUDA) @ mixing + 0.1)
    return rows


def update_times(sizes, workers):
    """The seconds of each update that follows a push, from a server that is asked for its basis."""
    spec = StreamSpec("data", SummaryRule(SubspaceOptions(sizes.rank).resolve(sizes.width)))
    hub, job = Hub(device=CUDA), {"protocol": PROTOCOL, "job": "job"}
    hub.open(pb.OpenRequest(streams=[spec.to_message()], **job))
    pushes, every = [], power_law(workers * sizes.tokens, sizes.width, torch.bfloat16)
    for number, rows in enumerate(every.split(sizes.tokens)):
        epoch = hub.claim(pb.ClaimRequest(slot=str(number), **job)).epoch
        push = pb.PushRequest(slot=str(number), epoch=epoch, sequence=1, **job)
        push.wants.add(stream=spec.name)
        (accumulator := spec.method.accumulator()).add(Batch(rows))
        spec.write_contribution(push.caches.add(), Contribution(accumulator.snapshot()))
        hub.push(push)
        pushes.append(push)
    runs, warm_up = [], sizes.updates // 8 + 1
    for number in range(warm_up + sizes.updates):
        pushes[number % workers].sequence += 1
        hub.push(pushes[number % workers])
        runs.append(timed(hub.update)[0])
    stream = hub.status(pb.StatusRequest(**job)).jobs[0].streams[0]
    assert (stream.version, stream.failed_updates) == (len(runs), 0), stream  # a hub hides failures
    return runs[warm_up:]


def update(sizes):
    """An update ends with the basis on the host. Some cost more, so the target is for the mean."""
    times = {workers: update_times(sizes, workers) for workers in sizes.workers}
    measures = statistics.mean, statistics.median, max
    lines = [(n, *(duration(measure(runs)) for measure in measures)) for n, runs in times.items()]
    title = f"{sizes.updates} server updates, d={sizes.width:,}, k={sizes.rank}"
    table(title, ["workers", "mean", "median", "slowest"], lines)
    for workers, runs in times.items():
        name, mean = f"A whole server update, {workers} workers", statistics.mean(runs)
        yield Figure(name, duration(mean), "at most 200 µs", mean <= 200e-6)


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def fit_peers(rows, rank):
    def covariance(dtype):
        scatter = Scatter(rows.shape[1], torch.float32)
        for block in rows.split(BLOCK_ROWS):
            scatter.add(block.to(dtype))
        return scatter.components(rank)

    def low_rank(size):
        return torch.pca_lowrank(rows.float(), size)[2][:, :rank].T

    return {
        "XᵀX in bfloat16, `eigh`": partial(covariance, torch.bfloat16),
        "XᵀX in TF32, `eigh`": tf32()(partial(covariance, torch.float32)),
        "`torch.pca_lowrank` in TF32, q=k+10": tf32()(partial(low_rank, rank + 10)),
        "`torch.pca_lowrank` in TF32, q=2k": tf32()(partial(low_rank, 2 * rank)),
    }


def fitted(sizes, count, dtype):
    rows = power_law(count, sizes.width, dtype)
    ours = {FIT: lambda: es.PCA(sizes.rank).fit(rows).components_}
    timings = race(ours | fit_peers(rows, sizes.rank), sizes.rounds)
    excess = judge(rows.split(BLOCK_ROWS // 4))
    lines = [(name, duration(t.seconds), span(t), excess(t.value)) for name, t in timings.items()]
    shape = f"{count:,}×{sizes.width} in {str(dtype).removeprefix('torch.')}"
    table(f"{shape}, k={sizes.rank}", ["", "time", "range", "excess residual"], lines)
    seconds = timings.pop(FIT).seconds
    ratio = min(timing.seconds for timing in timings.values()) / seconds
    name = f"{FIT} on {shape}, speed-up over the fastest peer"
    return Figure(name, f"{ratio:.2f}×", "at least 2×", ratio >= 2)


def fit(sizes):
    """A small card gets fewer rows, since `pca_lowrank` holds up to three copies of them."""
    count = sizes.rows
    while 3 * 4 * count * sizes.width > torch.cuda.mem_get_info(CUDA)[0]:
        count //= 2
    for dtype in (torch.float32, torch.bfloat16):
        yield fitted(sizes, count, dtype)
        torch.cuda.empty_cache()


def hardware():
    card = torch.cuda.get_device_properties(CUDA)
    packages = ["torch", "transformers", "numpy"]
    kernels = f"Triton {metadata.version('triton')}" if has_kernels(CUDA) else "no Triton kernels"
    return (
        f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB; "
        f"CUDA {torch.version.cuda}, {kernels}, "
        f"{', '.join(f'{name} {metadata.version(name)}' for name in packages)}, "
        f"Python {platform.python_version()}; {torch.get_num_threads()} host threads"
    )


def main():
    parts = {part.__name__: part for part in (attach, update, fit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to show that it runs")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here.")
    print(hardware())
    lines = []
    for name in options.only:
        torch.manual_seed(0)
        for figure in parts[name](SMALL if options.small else Sizes()):
            verdict = "not judged" if options.small else "met" if figure.met else "missed"
            lines.append((figure.name, figure.found, figure.target, verdict))
        torch.cuda.empty_cache()
    table("Targets", ["", "measured", "target on an H100", ""], lines)


if __name__ == "__main__":
    main()
