"""The server's costs: a push beside a bare gRPC echo, and its rates with many workers."""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import psutil
import torch

from benchmarks.serving import server
from benchmarks.timing import duration, hardware, table
from eigenstream.core.subspace.lost import LOST_ROWS
from eigenstream.core.subspace.summary import Summary
from eigenstream.proto import service_pb2 as pb
from eigenstream.store.malloc import tune_malloc
from eigenstream.worker.client.remote import Remote
from tests.messages import exported, opening, pushing, summary_rule
from tests.processes import until

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def random_summary(method, seed=0):
    settings = method.settings
    rows = torch.randn(
        settings.height, settings.width, generator=torch.Generator().manual_seed(seed)
    )
    rows /= torch.arange(1, settings.height + 1)[:, None]
    lost = (rows[-1] * torch.randn(LOST_ROWS, settings.width)).to(settings.lost_dtype)
    mean = torch.zeros(settings.width, dtype=torch.float64)
    return Summary(1, 1.0, mean, rows.double().square().sum(), rows, lost=lost)


def echo_server(pipe):
    tune_malloc()  # as `serve` does
    handler = grpc.unary_unary_rpc_method_handler(lambda raw, _: raw)
    handlers = [grpc.method_handlers_generic_handler("bench", {"Echo": handler})]
    echo = grpc.server(ThreadPoolExecutor(32), handlers, options=UNLIMITED)
    port = echo.add_insecure_port("127.0.0.1:0")
    echo.start()
    pipe.send(port)
    pipe.recv()


def latency():
    """A push includes encoding the tensors, decoding and checking them, and the slot's swap."""
    ours, theirs = multiprocessing.Pipe()
    (
        echoing := multiprocessing.get_context("spawn").Process(target=echo_server, args=[theirs])
    ).start()
    lines = []
    with (
        server() as real,
        closing(Remote(real.address)) as link,
        grpc.insecure_channel(f"127.0.0.1:{ours.recv()}", UNLIMITED) as channel,
    ):
        echo = channel.unary_unary("/bench/Echo")
        for width, rank in ((128, 8), (1024, 32), (2048, 64), (16_384, 128)):
            method, job = summary_rule(width, rank, method="sketch"), f"d={width}"
            link.open(opening(job, method))
            summary, echoes, pushes = random_summary(method), [], []
            raw = pushing(summary, job=job).SerializeToString()
            for sequence in range(1, min(2000, 10**9 // len(raw))):
                began = time.perf_counter()
                echo(raw)
                between = time.perf_counter()
                reply = link.push(pushing(summary, job=job, sequence=sequence))
                pushes.append(time.perf_counter() - between)
                echoes.append(between - began)
                assert reply.outcome == reply.OUTCOME_ACCEPTED
            push, bare = statistics.median(pushes), statistics.median(echoes)
            lines.append(
                (
                    f"{len(raw) / 1024:,.0f} KB",
                    duration(push),
                    duration(bare),
                    f"{push / bare:.2f}×",
                )
            )
    ours.send(None)
    echoing.join()
    table("One push, against an echo of the same bytes", ["size", "push", "echo", "ratio"], lines)


def flood(real, job, method, workers, each, pulling=False):
    """Every worker, on a connection of its own, pushes `each` summaries as fast as it can."""
    links = [Remote(real.address) for _ in range(workers)]
    links[0].open(opening(job, method))
    requests = [pushing(random_summary(method, w), f"w{w}", job=job) for w in range(workers)]
    memory, process = [], psutil.Process(real.process.pid)

    def work(link, request):
        for sequence in range(1, each + 1):
            request.sequence = request.caches[0].summary.count = sequence
            if pulling:
                del request.wants[:]
                request.wants.append(pb.Want(stream="data"))
            assert link.push(request).outcome == pb.PushReply.OUTCOME_ACCEPTED
            if link is links[0] and sequence % max(each // 5, 1) == 0:
                memory.append(process.memory_info().rss)

    began = time.perf_counter()
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, links, requests))
    seconds = time.perf_counter() - began
    assert exported(links[0], job)["data"].count == workers * each
    for link in links:
        link.close()
    return workers * each / seconds, memory


def update_seconds(real):
    """The mean of three updates, once the pushes have stopped."""

    def stream():
        return real.status().jobs[0].streams[0]

    before = stream()
    until(lambda: stream().updates >= before.updates + 3)
    after = stream()
    return (after.update_seconds - before.update_seconds) / (after.updates - before.updates)


def capacity():
    method, lines = summary_rule(768, 32), []
    for workers in (4, 64, 256):
        with server(OMP_NUM_THREADS="1") as real:
            rate, _ = flood(real, "job", method, workers, 10_240 // workers)
            update = update_seconds(real)
            pulled, _ = flood(real, "pulled", method, workers, 5120 // workers, pulling=True)
        lines.append((workers, f"{rate:,.0f}", f"{pulled:,.0f}", duration(update)))
    headings = ["workers", "pushes a second", "with a basis pulled each time", "one update"]
    table("One stream, d=768, k=32, 398 KB a push", headings, lines)


def soak():
    with server() as real:
        rate, memory = flood(real, "job", summary_rule(256, 8), 256, 400)
    sizes = ", ".join(f"{size / 1e6:.0f}" for size in memory)
    print(f"\n256 clients made 102,400 pushes, at {rate:,.0f} a second, and none was lost.")
    print(f"The server's memory after each fifth of them, in MB: {sizes}")


if __name__ == "__main__":
    print(hardware())
    tune_malloc()
    for part in sys.argv[1:] or ["latency", "capacity", "soak"]:
        {"latency": latency, "capacity": capacity, "soak": soak}[part]()
