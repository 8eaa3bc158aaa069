import os
import subprocess
import sys

import pytest
import torch

from tests.kernels.compiled import SHARED_LIMIT, VARIANTS, needs


def test_kernels_agree_with_float64():
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/kernels/checks.py"]
    run = subprocess.run(command, env=os.environ | interpret, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("capability", SHARED_LIMIT)
@pytest.mark.parametrize("name", VARIANTS)
def test_kernel_compiles_within_shared_memory_and_without_spills(name, capability):
    found = needs(name, capability)
    assert found.shared <= SHARED_LIMIT[capability]
    assert found.spilled == 0
