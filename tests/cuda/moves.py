"""The changes of device that a stream of rows may make."""

import pytest
import torch

_TWO = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
MOVES = [("cpu", "cuda:0"), ("cuda:0", "cpu"), pytest.param("cuda:0", "cuda:1", marks=_TWO)]
