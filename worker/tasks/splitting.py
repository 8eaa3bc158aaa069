"""How many shards a site asks for. More let others share a straggler's work, but each costs."""

import math
from collections.abc import Callable

import torch

from eigenstream.core.heads.settings import HeadSettings

# With three shards each, three workers do the work of four in 4/3 of the time, and no split does
# better.
_EACH = 3
_JOINERS = 4  # on a named server, a fit is split as for this many workers, since more may join
_LEAST_ROWS = 1024  # so that a shard's claim and last push are a small part of its time
_READ_FOR_EACH_PUSHED = 8  # bytes
_MOST_KEPT = 1 << 28  # bytes of statistics that a worker may hold for its extra shards


def most_shards(workers: int, affords: Callable[[int], bool], *, joinable: bool) -> int:
    """The largest multiple of the workers that is both of use and affordable."""
    each = max(_EACH, math.ceil(_EACH * _JOINERS / workers) if joinable else 0)
    wanted = range(each * workers, workers, -workers) if joinable or workers > 1 else ()
    return next(filter(affords, wanted), workers)


def worth_pushing(rows: float, width: int, nbytes: int, device: torch.device) -> bool:
    """Whether a shard's rows outweigh its statistics. A GPU reads faster, and pushes no faster."""
    rows /= 1 if device.type == "cpu" else 4
    return rows >= _LEAST_ROWS and 4 * rows * width >= _READ_FOR_EACH_PUSHED * nbytes


def can_keep(nbytes: int, shards: int, workers: int) -> bool:
    """Whether workers can hold their finished shards for a second pass."""
    return (shards / workers - 1) * nbytes <= _MOST_KEPT


def head_bytes(settings: HeadSettings, classes: int) -> int:
    """Of one shard's covariances. Until their totals are known, balanced classes have one each."""
    apart = classes * settings.width**2 * (settings.class_weight == "balanced")
    return 8 * ((settings.width + settings.outputs + classes) ** 2 + apart)
