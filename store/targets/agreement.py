"""Whether two copies of a column plainly disagree, however each was rounded or spelled."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import correlation

from eigenstream.store.labels import MISSING, TRUTHS, number_in
from eigenstream.store.targets.ids import Id

_SAMPLED = 256
_FEWEST = 3  # cells that must differ, and a tenth of all
_RELATED = 0.5  # a correlation of ranks that no shuffle gives
_WORD = re.compile(r"[1-9][0-9]*|[^\W\d_]+")


def first_disagreement(ours: Sequence[Id], theirs: Sequence[Id]) -> int | None:
    """The place of a cell that differs, if half as many do as would after a shuffle."""
    if len(ours) != len(theirs):
        return None
    every = range(0, len(ours), -(-len(ours) // _SAMPLED))
    places = [n for n in every if MISSING.isdisjoint((str(ours[n]), str(theirs[n])))]
    one, other = ([str(cells[n]) for n in places] for cells in (ours, theirs))
    if min(len(set(one)), len(set(other))) < 2 or _rise_together(one, other):
        return None  # a constant has no order to show
    own, others = list(map(_words, one)), list(map(_words, other))
    wrong = [n for n, a, b in zip(places, own, others, strict=True) if _differ(a, b)]
    half = len(places) // 2
    by_chance = sum(map(_differ, own, others[half:] + others[:half]))
    return wrong[0] if len(wrong) >= max(_FEWEST, len(places) / 10, by_chance / 2) else None


def _rise_together(one: Sequence[str], other: Sequence[str]) -> bool:
    """Numbers may have been rounded, scaled or standardised."""
    pairs = zip(map(_number, one), map(_number, other), strict=True)
    numbers = [pair for pair in pairs if not math.isnan(sum(pair))]
    own, theirs = ([pair[side] for pair in numbers] for side in (0, 1))
    varied = 2 * len(numbers) > len(one) and min(len(set(own)), len(set(theirs))) > 1
    return varied and correlation(own, theirs, method="ranked") > _RELATED


def _number(cell: str) -> float:
    number = TRUTHS.get(cell, number_in(cell))
    return math.nan if number is None else number


def _words(cell: str) -> Counter[str]:
    return Counter(_WORD.findall(cell.casefold()) or [cell])


def _differ(one: Counter[str], other: Counter[str]) -> bool:
    """07/19/2026 lies within 2026-07-19 08:00, and a file's name within its path."""
    return not (one <= other or other <= one)
