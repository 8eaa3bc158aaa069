"""With no card, run each file of `tests/cuda` on the stand-in. With one, pytest collects them."""

import re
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
    outcome = run("-m", "benchmarks.gpu", "--small", command=[sys.executable], **environment())
    tables, targets = outcome.succeeded().out.split("\nTargets\n")
    assert tables.startswith("stand-in, sm_90")
    assert re.findall(r"attach|server update|PCA\.fit", targets) == (
        ["attach", "attach", "server update", "PCA.fit", "PCA.fit"]
    )
    excesses = re.findall(r"\| (\d+\.\d{5}) \|$", tables, re.MULTILINE)
    assert len(excesses) == 16  # three hooks at two widths, and five fits in two types
    assert max(map(float, excesses)) < 1e-3


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_on_the_stand_in(path, tmp_path):
    report = tmp_path / "report.xml"
    flags = "--junit-xml", report, "--basetemp", tmp_path / "temporary"
    outcome = run(path, *flags, command=PYTEST, **environment())
    assert outcome.code == 0, outcome.out + outcome.err
    suite = ElementTree.parse(report).find("testsuite")
    assert int(suite.get("tests")) > 0
    skipped = [each.get("message") for each in suite.iter("skipped")]
    assert all("Transformers 5" in reason for reason in skipped), outcome.out
