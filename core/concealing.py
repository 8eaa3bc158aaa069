"""Statistics in a form that tells no more of any row than their mean and covariance do."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.heads.memory import Memory
from eigenstream.core.linalg.draws import noise
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.subspace.lost import LOST_ROWS
from eigenstream.core.subspace.summary import Summary
from eigenstream.core.subspace.truncation import leading_codes

_BLENDED = 32 * LOST_ROWS  # rows, from which each row of a sketch is a sum of dozens anyway


@isolated()
def concealed(statistics: Any) -> Any:
    """A `Summary` or a `Memory`. A selected memory's samples are left as they are."""
    if isinstance(statistics, Memory):
        summary, *by_class = map(_turned, (statistics.summary, *statistics.by_class))
        return replace(statistics, summary=summary, by_class=tuple(by_class))
    return _turned(statistics) if isinstance(statistics, Summary) else statistics


def _turned(summary: Summary) -> Summary:
    """A factor of few rows is those very rows, and a lost row may be one. Turn both."""
    matrix, lost = summary.matrix, summary.lost
    if summary.dense or not len(matrix):
        return summary
    if lost is not None:
        if min(summary.count, summary.weight) >= _BLENDED:
            return summary
        # Spread again, since later merges add them with random signs.
        lost = (_spread().to(lost.device) @ leading_codes(lost, LOST_ROWS) @ lost.double()).to(lost)
    matrix = (leading_codes(matrix, len(matrix)) @ matrix.double()).to(matrix.dtype)
    return replace(summary, matrix=matrix, lost=lost)


@cache
def _spread() -> Tensor:
    turn: Tensor = torch.linalg.qr(noise((LOST_ROWS, LOST_ROWS), seed=0).double()).Q
    return turn
