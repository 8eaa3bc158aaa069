"""When the scores that some workers found on their own rows can stand for all the rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.heads.validation.score import Tally
from eigenstream.core.linalg.graded import column_squares
from eigenstream.core.subspace.summary import Summary

_RECENT = 0.8  # of its rows, which a head must have had when it was scored
# A squared gap between two means, in variances: a tenth of a deviation, or 5% of the rows in other
# classes. Chance adds about one over the count, and is allowed this many times that.
_GAP, _CHANCE = 0.01, 4


@dataclass(frozen=True)
class Centre:
    """Of one worker's [features | targets]."""

    count: int
    weight: float
    mean: Tensor


def workers_tally(
    tallies: Mapping[str, Tally], centres: Mapping[str, Centre], whole: Summary, width: int
) -> Tally | None:
    """The sum of the recent ones, unless their workers' rows are unlike the `whole`."""
    recent = {
        name: tally
        for name, tally in tallies.items()
        if tally.weight and _RECENT * whole.count <= tally.count <= whole.count
    }
    scored = [centres[name] for name in recent]
    if not scored or (len(scored) < len(centres) and not _typical(scored, whole, width)):
        return None
    return Tally.total(list(recent.values()), whole.count)


def _typical(parts: list[Centre], whole: Summary, width: int) -> bool:
    """Gaps are averaged over the features. Over classes their sum is the χ² divergence."""
    weight, chance = sum(part.weight for part in parts), _CHANCE / sum(part.count for part in parts)
    gap = torch.stack([(part.mean - whole.mean) * (part.weight / weight) for part in parts]).sum(0)
    gaps = (gap.square() / column_squares(whole.matrix, whole.dense)).nan_to_num(nan=0) - chance
    return bool(gaps[:width].mean() <= _GAP) and bool(gaps[width:].sum() <= _GAP)
