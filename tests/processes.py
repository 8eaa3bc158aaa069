"""Real servers and commands for the tests."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from unittest import mock

from eigenstream.launch import cli
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.proto.link import PROTOCOL
from eigenstream.server.hub import Hub
from eigenstream.server.loops import running
from eigenstream.server.service import listening
from eigenstream.worker.client.remote import Remote

COMMAND = [sys.executable, "-m", "eigenstream"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def succeeded(self):
        assert self.code == 0, self.err
        return self

    def refused(self, pattern):
        """One clear line, a non-zero exit and no traceback."""
        assert self.code == 1
        assert len(self.err.splitlines()) == 1, self.err
        assert re.search(pattern, self.err), self.err


def call(*arguments):
    """The command line in this process, which saves importing torch again."""
    out, err, code = StringIO(), StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["eigenstream", *map(str, arguments)]),
        mock.patch("signal.signal"),
        mock.patch.object(cli, "show_logs"),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            cli.run()
        except SystemExit as stop:
            code = stop.code
    return Outcome(code, out.getvalue(), err.getvalue())


def start(*arguments, command=COMMAND, **environment):
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, timeout=200):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return Outcome(process.returncode, out, err)


def run(*arguments, **options):
    return finish(start(*arguments, **options))


def torchrun(ranks, *arguments):
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return run(*rendezvous, "--nproc-per-node", ranks, *arguments, command=TORCHRUN)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=60.0):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return found


def status_of(link, job=""):
    return link.status(pb.StatusRequest(protocol=PROTOCOL, job=job))


@contextmanager
def hosted(access=None, address="127.0.0.1:0", health=False, **options):
    with (
        running(Hub(**options)) as hub,
        listening(hub, address, access or Access(), health=health) as bound,
    ):
        yield hub, bound


class ServerProcess:
    """`eigenstream serve`, which keeps its ports when it is started again."""

    def __init__(self, state, *flags, command=COMMAND, **environment):
        self._command = command
        self.state, self._flags, self._environment = state, flags, environment
        self.address = self.metrics = "127.0.0.1:0"
        self.log = state.with_suffix(".log")

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)

    def start(self):
        flags = ["--listen", self.address, "--metrics", self.metrics, "--state", self.state]
        with self.log.open("w") as log:
            command = [*self._command, "serve", *map(str, [*flags, *self._flags])]
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | self._environment)

        def ready():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"http://(\S+)/metrics\n.*listening on (\S+)\n", self.log.read_text())

        self.metrics, self.address = until(ready).groups()
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def status(self, job=""):
        with closing(Remote(self.address)) as link:
            return status_of(link, job)
