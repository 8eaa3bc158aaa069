"""What every format gives: a file's rows, and its other columns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from eigenstream.core.errors import InputError

Run = tuple[int, int]  # rows from one index up to another


@dataclass(frozen=True)
class Source:
    """A data file, with the columns that the names of its folders give each of its rows."""

    path: Path
    partitions: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Selection:
    """Which part of each file is its rows."""

    column: str | None = None
    beside: tuple[str, ...] = ()  # columns of labels, weights or ids, which are never in a row
    skip_missing: bool = False


class RowFile(Protocol):
    """One file of any format, which reads runs of its rows into a buffer."""

    @property
    def path(self) -> Path: ...
    @property
    def count(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, runs: Sequence[Run], out: Tensor) -> Tensor | None:
        """Fill `out`. Under `skip_missing` a null row is zeros, and is flagged in the answer."""


class Table(Protocol):
    """One file of any format, as named columns of equal length."""

    @property
    def path(self) -> Path: ...
    @property
    def names(self) -> Sequence[str]: ...

    def count(self, name: str) -> int: ...

    def values(self, name: str, start: int = 0) -> Iterator[np.ma.MaskedArray[Any, Any]]:
        """The column from a row on, in batches. Text is of kind U, and a null is masked."""


def choose(path: Path, kind: str, names: Sequence[str], wanted: str | None) -> str:
    """The one tensor or column that holds the rows."""
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if not names:
        raise InputError(f"{path} has no {kind} of numeric vectors")
    problem = f"no {kind} of vectors named {wanted!r}" if wanted else f"more than one {kind}"
    raise InputError(f"{path} has {problem}; pass --column with one of {', '.join(sorted(names))}")


def rows_and_width(path: Path, shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) < 2 or shape[-1] == 0:
        raise InputError(f"{path} has shape {tuple(shape)}, but rows need (..., width)")
    return math.prod(shape[:-1]), shape[-1]
