"""With no card, run each file of `tests/cuda` on the stand-in. With one, pytest collects them."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from tests.processes import run
from tests.standin.build import environment

FILES = sorted((Path(__file__).parent / "cuda").glob("test_*.py"))
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/cuda runs on the card itself"),
    pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in needs g++"),
]


def test_the_gpu_benchmark_runs():
    said = run("-m", "benchmarks.gpu", command=[sys.executable], **environment()).succeeded().out
    assert all(name in said for name in ("polar update", "MGS update", "three CUDA workers"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_on_the_stand_in(path, tmp_path):
    report = tmp_path / "report.xml"
    flags = "--junit-xml", report, "--basetemp", tmp_path / "temporary"
    outcome = run(path, *flags, command=PYTEST, **environment())
    assert outcome.code == 0, outcome.out + outcome.err
    suite = ElementTree.parse(report).find("testsuite")
    assert int(suite.get("tests")) > 0
    assert int(suite.get("skipped")) == 0, outcome.out
