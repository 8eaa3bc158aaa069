"""Seeded faults on real processes. `python -m tests.faults 500` runs that many.

Two sites fit one job through a proxy. When a call of a named phase comes by, the proxy does the
next fault planned for that phase. Whatever it kills, it starts again with the same command.
"""

import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import torch

import eigenstream as es
from eigenstream.launch import cli
from eigenstream.proto import service_pb2 as pb
from tests import slow, truth
from tests.processes import free_port, until

LABELS = np.arange(4096) // 1024
ROWS = truth.decaying_rows(4096, 40).numpy() + np.eye(40, dtype=np.float32)[LABELS]
SITES = {"a": slice(0, 2100), "b": slice(2100, None)}
JOBS = {
    "exact": ["fit", "--rank", "3", "--method", "exact"],
    "sketch": ["fit", "--rank", "3", "--method", "sketch"],
    "head": ["fit-head", "--ridge", "1"],
    "softmax": ["fit-head", "--ridge", "1", "--loss", "cross-entropy"],
}
FAULTS = (
    "drop the request",
    "drop the reply",
    "repeat",
    "deliver late",
    "pause the worker",
    "pause the server",
    "kill the worker before",
    "kill the worker after",
    "kill the server before",
    "kill the server after",
    "lose the disk",
)
PHASES = ("claim", "collect", "collect", "collect", "final", "round", "round", "measure", "export")
ABSENT = {"exact": ("round", "measure"), "sketch": ("round",), "head": ("round",), "softmax": ()}

context = multiprocessing.get_context("forkserver")


def _command(arguments, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv = ["eigenstream", *map(str, arguments)]
    slow.slow_down()
    cli.main()


class Supervised:
    def __init__(self, arguments, log):
        self._order, self.log, self.lock = (arguments, log), log, threading.RLock()
        self.start()

    def start(self):
        self.process = context.Process(target=_command, args=self._order)
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()

    def restart(self, meanwhile=lambda: None):
        with self.lock:
            self.kill()
            meanwhile()
            self.start()

    def pause(self, seconds):
        with self.lock:
            os.kill(self.process.pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(self.process.pid, signal.SIGCONT)

    def ended(self):
        with self.lock:
            assert self.process.exitcode in (None, 0), self.log.read_text()
            return self.process.exitcode == 0


def phase_of(method, raw):
    if method == "Push":
        push = pb.PushRequest.FromString(raw)
        if not push.durable and any(cache.findings.report.trial for cache in push.caches):
            return "round"
        if not push.durable:
            return "collect" if push.caches else None
        return "measure" if push.progress.refined else "final"
    return {"Claim": "claim", "Export": "export"}.get(method)


class Scenario:
    def __init__(self, folder, job, plan):
        self.folder, self.job, self.plan, self.fired = folder, job, list(plan), []
        self._late, self._lock = [], threading.Lock()

    def run(self):
        address, state = f"127.0.0.1:{free_port()}", self.folder / "state"
        flags = "--metrics", "off", "--state", state, "--checkpoint-seconds", 0.05
        self.server = Supervised(["serve", "--listen", address, *flags], self.folder / "server.log")
        backoff = [(f"grpc.{end}_reconnect_backoff_ms", 100) for end in ("initial", "max")]
        self._channel = grpc.insecure_channel(address, [*backoff, ("grpc.enable_http_proxy", 0)])
        self.workers, proxies = {}, {site: self._proxy(site) for site in SITES}
        try:
            for site, own in SITES.items():
                np.save(rows := self.folder / f"{site}.npy", ROWS[own])
                np.save(labels := self.folder / f"{site}-labels.npy", LABELS[own])
                command = [*JOBS[self.job], rows, "--out", self.folder / site, "--job", "job"]
                command += ["--server", proxies[site][1], "--site", site, "--expect", 2]
                command += ["--lease", 0.5]
                command += ["--targets", labels] * (command[0] == "fit-head")
                self.workers[site] = Supervised(command, self.folder / f"{site}.log")
            until(lambda: all([worker.ended() for worker in self.workers.values()]), 120)  # noqa: C419
        finally:
            for proxy, _ in proxies.values():
                proxy.stop(0).wait()
            for process in (self.server, *self.workers.values()):
                with process.lock:
                    process.kill()
            self._channel.close()
        assert not self.plan, f"these faults never fired: {self.plan}"
        return [es.load(self.folder / site)["data"] for site in SITES]

    def _proxy(self, site):
        scenario = self

        class Handler(grpc.GenericRpcHandler):
            def service(self, details):
                return grpc.unary_unary_rpc_method_handler(
                    lambda raw, call: scenario._relay(site, details.method, raw, call)
                )

        options = [
            ("grpc.http2.min_ping_interval_without_data_ms", 500),
            ("grpc.keepalive_permit_without_calls", 1),
        ]
        proxy = grpc.server(ThreadPoolExecutor(4), handlers=[Handler()], options=options)
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        return proxy, f"127.0.0.1:{port}"

    def _relay(self, site, method, raw, call):
        def send(method=method, raw=raw):
            return self._channel.unary_unary(method)(raw, 30, wait_for_ready=True)

        with self._lock:
            phase = phase_of(method.rpartition("/")[2], raw)
            fault = next((fault for planned, fault in self.plan if planned == phase), None)
            if fault:
                self.plan.remove((phase, fault))
            late, self._late = self._late, []
        try:
            reply = self._inflict(fault, send, self.workers[site]) if fault else send()
        except grpc.RpcError as error:
            call.abort(error.code(), error.details())
        finally:
            self.fired += [(phase, fault)] * bool(fault)
            for straggler in late:  # after the call that overtook it
                with suppress(grpc.RpcError):
                    straggler()
        return call.abort(grpc.StatusCode.UNAVAILABLE, fault) if reply is None else reply

    def _inflict(self, fault, send, worker):
        """Returns the reply, or None if the worker is to hear none."""
        victim = self.server if "server" in fault else worker
        if fault.startswith("pause"):
            pausing = threading.Thread(target=victim.pause, args=[0.3])
            pausing.start()
            try:
                return send()
            finally:
                pausing.join()
        if fault in ("repeat", "drop the reply", "lose the disk") or fault.endswith("after"):
            with suppress(grpc.RpcError):
                send()
        if fault.startswith("kill"):
            victim.restart()
        elif fault == "lose the disk":
            self.server.restart(lambda: shutil.rmtree(self.folder / "state", ignore_errors=True))
        elif fault == "deliver late":
            self._late.append(send)
        return send() if fault == "repeat" else None


def check(job, found):
    assert found.count == len(ROWS)
    if job == "head":
        weight, bias = truth.ridge(ROWS, np.eye(4)[LABELS], 1)
        np.testing.assert_allclose(found.affine(), np.c_[weight, bias], atol=1e-6, rtol=0)
        assert abs(found.validation_score - (found.predict(ROWS) == LABELS).mean()) < 0.01
    elif job == "softmax":
        from sklearn.linear_model import LogisticRegression  # which every child would load

        peer = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(truth.wide(ROWS), LABELS)
        chances = found.probabilities(found.scores(torch.from_numpy(ROWS)))
        np.testing.assert_allclose(chances, peer.predict_proba(ROWS), atol=0.01)
    elif job == "exact":
        assert truth.distance(found.components, truth.pca(ROWS, 3)[1]) < 1e-6
        np.testing.assert_allclose(found.explained_variance, truth.pca(ROWS, 3)[0], rtol=1e-6)
    else:
        along = truth.variances_along(found.components, ROWS)
        np.testing.assert_allclose(found.explained_variance, along, rtol=1e-5)
        assert truth.excess(found.components, ROWS) < 5e-4


def inflict(total, seed=0):
    """Run scenarios until `total` faults have fired, and count them by phase and kind."""
    context.set_forkserver_preload(["eigenstream.launch.fitting", "eigenstream.server.service"])
    chance, fired, deck = random.Random(seed), Counter(), []
    for job in list(JOBS) * total:
        plan = []
        for phase in [p for p in PHASES if p not in ABSENT[job]][: total - fired.total()]:
            deck = deck or chance.sample(FAULTS, len(FAULTS))
            # Once a site has left with its result, nothing could refill a lost disk.
            safe = [
                f for f in deck if f != "lose the disk" or phase in ("claim", "collect", "round")
            ]
            plan.append(
                (phase, deck.pop(deck.index(safe[0])) if safe else chance.choice(FAULTS[:-1]))
            )
        if not plan:
            break
        with tempfile.TemporaryDirectory() as folder:
            scenario = Scenario(Path(folder), job, plan)
            for found in scenario.run():
                check(job, found)
        assert sorted(scenario.fired) == sorted(plan)
        fired.update(plan)
    return fired


if __name__ == "__main__":
    began, fired = time.monotonic(), inflict(*map(int, sys.argv[1:]))
    for place in (0, 1):
        print(dict(Counter(pair[place] for pair in fired.elements())))
    seconds = time.monotonic() - began
    print(f"{fired.total()} faults fired in {seconds:.0f} s, and every result was right")
