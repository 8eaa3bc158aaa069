import gc
import os
import weakref

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side, with many processes

import pytest
import torch

from eigenstream.worker.client.uplink import Uplink
from tests.processes import ServerProcess, hosted


def pytest_collection_finish():
    gc.freeze()  # `attach` and the collector need not search all that the tests import


@pytest.fixture(autouse=True)
def _no_ambient_access(monkeypatch):
    for name in [name for name in os.environ if name.startswith("EIGENSTREAM_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _no_uplink_outlives_its_test(monkeypatch):
    """Or it would log the loss of its server in the middle of a later test."""
    started, start = weakref.WeakSet(), Uplink.start
    monkeypatch.setattr(Uplink, "start", lambda uplink: (started.add(uplink), start(uplink))[1])
    yield
    for uplink in list(started):
        uplink.close()


@pytest.fixture
def served():
    """A real gRPC server in this process: its hub and its address."""
    with hosted() as both:
        yield both


@pytest.fixture
def server(tmp_path):
    """`eigenstream serve` in a process of its own."""
    with ServerProcess(tmp_path / "state") as process:
        yield process


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
