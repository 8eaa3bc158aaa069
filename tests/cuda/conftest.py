"""The public interface on CUDA, against float64.

These run on a card where there is one, and otherwise `tests/test_cuda_route.py` runs them on the
stand-in. They download nothing, and host their servers in this process.
"""

import os

import pytest
import torch

from tests import standin
from tests.processes import hosted
from tests.standin import counts

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


class Launches:
    """The Triton kernels that any process has launched. Only the stand-in can tell."""

    def __init__(self, log):
        self._log = log

    def processes(self, kernel):
        lines = [line.split() for line in self._log.read_text().splitlines()]
        return {int(pid) for pid, name in lines if name == kernel}

    def include(self, *kernels):
        """Without this check, a test would pass on the CPU's route too."""
        if standin.active():
            assert [kernel for kernel in kernels if not self.processes(kernel)] == []

    def include_in_subprocesses(self, count, kernel):
        if standin.active():
            assert len(self.processes(kernel) - {os.getpid()}) == count


@pytest.fixture(scope="session")
def launch_log(tmp_path_factory):
    """One for the session, since a fork server keeps the environment that it began with."""
    log = tmp_path_factory.mktemp("launches") / "log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(counts.LAUNCH_LOG, str(log))
        yield log


@pytest.fixture(autouse=True)
def launches(launch_log):
    launch_log.write_text("")
    counts.reset()
    torch.manual_seed(0)
    return Launches(launch_log)


@pytest.fixture
def cuda_server():
    """The address of a server that computes on CUDA."""
    with hosted(device=torch.device("cuda")) as (_, address):
        yield address


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")
