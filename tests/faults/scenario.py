"""Servers, workers and the proxies between them, which inflict the faults."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import grpc

from eigenstream.launch import cli
from eigenstream.worker.client import uplink
from tests.processes import free_port, until

FAULTS = (
    "drop the request",
    "drop the reply",
    "repeat",
    "deliver late",
    "cut the server off",
    "pause the worker",
    "pause the worker past its lease",
    "pause the server",
    "kill the worker before",
    "kill the worker after",
    "kill the server before",
    "kill the server after",
    "lose the disk",
)
LEASE = 0.4  # seconds
_PAUSE = 0.3

context = multiprocessing.get_context("forkserver")


def command(*arguments):
    sys.argv = ["eigenstream", *map(str, arguments)]
    cli.main()


def _child(name, log, target, *arguments):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    if not name.startswith("server"):
        os.environ["EIGENSTREAM_TOKEN"] = name  # by which a proxy knows its caller
    for pace in uplink.STEADY, uplink.WATCHFUL:
        vars(pace).update(least=0.002, factor=0)
    target(*arguments)


class Supervised:
    def __init__(self, name, folder, *order):
        self.log, self.lock = folder / f"{name}.log", threading.RLock()
        self._order = name, self.log, *order
        self.start()

    def start(self):
        self.process = context.Process(target=_child, args=self._order)
        self.process.start()

    def kill(self):
        with self.lock:
            self.process.kill()
            self.process.join()

    def restart(self, meanwhile=lambda: None):
        with self.lock:
            self.kill()
            meanwhile()
            self.start()

    def pause(self, seconds):
        with self.lock, suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(self.process.pid, signal.SIGCONT)

    def ended(self):
        with self.lock:
            assert self.process.exitcode in (None, 0), self.log.read_text()
            return self.process.exitcode == 0


class Server(Supervised):
    def __init__(self, name, folder):
        address, self.state, self.cut_until = f"127.0.0.1:{free_port()}", folder / name, 0
        flags = "--metrics", "off", "--state", self.state, "--checkpoint-seconds", 0.05
        super().__init__(name, folder, command, "serve", "--listen", address, *flags)
        backoff = [(f"grpc.{end}_reconnect_backoff_ms", 100) for end in ("initial", "max")]
        self.channel = grpc.insecure_channel(address, [*backoff, ("grpc.enable_http_proxy", 0)])


class Scenario(ABC):
    """One job, from its start to its checked result."""

    phases: tuple[str, ...]  # in which it takes a fault, once for each time that one is named
    early: tuple[str, ...]  # those in which every worker is still there to refill a lost disk
    servers = 1

    def __init__(self):
        self.fired, self.seen = [], Counter()
        self.workers, self._late, self._lock = {}, {}, threading.Lock()

    @abstractmethod
    def orders(self, addresses):
        """Each worker's function and its arguments, by name."""

    @abstractmethod
    def phase_of(self, worker, method, raw):
        """The phase that a call belongs to, or None."""

    @abstractmethod
    def check(self, addresses):
        """Once every worker has ended."""

    def meanwhile(self):  # noqa: B027
        """Called again and again while they run."""

    def run(self, folder, plan):
        self.folder, self._plan, self.due = folder, list(plan), list(plan)  # until each has ended
        with ExitStack() as stack:
            servers = [Server(f"server-{place}", folder) for place in range(self.servers)]
            for server in servers:
                stack.callback(server.channel.close)
                stack.callback(server.kill)
            stack.callback(lambda: [worker.kill() for worker in self.workers.values()])
            addresses = ",".join(self._proxy(server, stack) for server in servers)
            with self._lock:  # so that no fault looks for a worker that is not listed yet
                for name, order in self.orders(addresses).items():
                    self.workers[name] = Supervised(name, folder, *order)
            until(lambda: self._over(servers), 120)
            assert not self.due, f"these faults never fired: {self.due}"
            self.check(addresses)

    def _over(self, servers):
        self.meanwhile()
        assert not any(server.ended() for server in servers)
        inflicting = len(self.due) > len(self._plan)
        return all([worker.ended() for worker in self.workers.values()]) and not inflicting  # noqa: C419

    def _proxy(self, server, stack):
        relay = partial(self._relay, server)

        class Handler(grpc.GenericRpcHandler):
            def service(self, details):
                return grpc.unary_unary_rpc_method_handler(partial(relay, details.method))

        options = [
            ("grpc.http2.min_ping_interval_without_data_ms", 500),
            ("grpc.keepalive_permit_without_calls", 1),
        ]
        proxy = grpc.server(ThreadPoolExecutor(32), handlers=[Handler()], options=options)
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        stack.callback(lambda: proxy.stop(0).wait())
        return f"127.0.0.1:{port}"

    def _relay(self, server, method, raw, call):
        def send():
            return server.channel.unary_unary(method)(raw, 30, wait_for_ready=True)

        worker = dict(call.invocation_metadata()).get("authorization", "").removeprefix("Bearer ")
        if worker and time.monotonic() < server.cut_until:
            call.abort(grpc.StatusCode.UNAVAILABLE, "cut off")
        with self._lock:
            phase = self.phase_of(worker, method.rpartition("/")[2], raw)
            fault = next((fault for planned, fault in self._plan if planned == phase), None)
            late = self._late.pop(kind := (server, worker, method), None)
            if fault:
                self._plan.remove((phase, fault))
            if fault == "deliver late":
                self._late[kind] = send
        try:
            reply = _inflict(fault, send, server, self.workers[worker]) if fault else send()
        except grpc.RpcError as error:
            call.abort(error.code(), error.details())
        finally:
            if late:  # after its own retry has overtaken it
                with suppress(grpc.RpcError):
                    late()
            if fault:
                self.fired.append((phase, fault))
                self.due.remove((phase, fault))
        return call.abort(grpc.StatusCode.UNAVAILABLE, fault) if reply is None else reply


def _inflict(fault, send, server, worker):
    """Returns the reply, or None if the worker is to hear none."""
    victim = server if "server" in fault else worker
    if fault.endswith("lease"):  # the call then arrives from a worker that has been given up on
        worker.pause(2.5 * LEASE)
        return send()
    if fault.startswith("pause"):
        pausing = threading.Thread(target=victim.pause, args=[_PAUSE])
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
        server.restart(lambda: shutil.rmtree(server.state, ignore_errors=True))
    elif fault == "cut the server off":
        server.cut_until = time.monotonic() + _PAUSE
    return send() if fault == "repeat" else None


def keep_up(uplinks):
    """Wait for the background threads to make a call each, so that faults meet many pushes."""
    heard = [(each, each.client.news) for each in uplinks if each.streams]
    while any(each.client.news is news and not each.error for each, news in heard):
        time.sleep(0.002)
