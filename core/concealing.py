"""Statistics in a form that tells no more of any row than their mean and covariance do."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.targets import Label
from eigenstream.core.heads.validation.sample import SIZE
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


def exposure(statistics: Any, settings: Any) -> str:
    """Words for the rows that even their means and covariance give away, if there are any."""
    if not isinstance(statistics, Summary | Memory) or not statistics.count:
        return ""
    if statistics.count <= 2:
        return "only one or two rows"
    if isinstance(statistics, Summary) or statistics.samples is not None:
        return ""
    if settings.multilabel:  # whose flags are ±1
        rarer = (1 - statistics.summary.mean[settings.width :].abs()) / 2 * statistics.count
        return "only one row with some flag" * bool(((rarer > 1e-6) & (rarer < 1.5)).any())
    if statistics.by_class:
        apart = zip(statistics.labels, statistics.by_class, strict=True)
        few = [label for label, part in apart if 0 < part.count <= 2]
        return f"only one or two rows of class {few[0]!r}" if few else ""
    lone = _lone_classes(statistics)
    return f"only one row of class {lone[0]!r}" if lone else ""


def _lone_classes(memory: Memory) -> list[Label]:
    """A sample that is full may lack some of a class's rows, so its share of them must agree."""
    sample, size = memory.validation.filled(), len(labels := memory.labels)
    if not size:
        return []
    shares = memory.summary.mean[-size:]
    lone = (sample.classes.bincount(minlength=size) <= 1) & (shares > 0)
    if len(sample) == SIZE:
        lone &= shares * memory.count < 1.5
    return [labels[place] for place in lone.nonzero()[:, 0].tolist()]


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
