"""Noticing that later workers hold an earlier group's rows between them, dealt out anew."""

from collections.abc import Sequence

import numpy as np

_CLOSE = 1e-2  # of the standard error
_LEAST_COLUMNS = 8  # that vary. Fewer might match by chance


def redealt(counts: Sequence[int], means: Sequence[Sequence[float]]) -> range:
    """The workers, in order of arrival, that have the same count and mean as all those after them.

    The workers' own means give the scale, so rows that were centred on each never match.
    """
    sizes, each = np.array(counts), np.array(means)
    rows = np.concatenate([[0], sizes.cumsum()])
    sums = np.vstack([0 * each[:1], (sizes[:, None] * (each - each[0])).cumsum(0)])
    spread = (each - each[0]).std(0)
    if (spread > 0).sum() < _LEAST_COLUMNS:
        return range(0)
    starts = {int(total): place for place, total in enumerate(rows)}
    for middle in range(1, len(sizes)):
        later = rows[-1] - rows[middle]
        if (start := starts.get(int(rows[middle] - later))) is not None:
            gap = np.abs(sums[-1] - 2 * sums[middle] + sums[start]) / later
            error = spread / np.sqrt(len(sizes) - start)
            if len(sizes) - start > 2 and (gap <= _CLOSE * error).all():  # two would be twins
                return range(start, middle)
    return range(0)
