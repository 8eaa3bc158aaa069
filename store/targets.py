"""Labels, flags, regression targets or weights, one a row, from .npy, Parquet or text files."""

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import IGNORED_LABEL, Classes, Label, Targets
from eigenstream.core.weights import checked_weights, refuse_weightless
from eigenstream.store.arrays import tensor_of
from eigenstream.store.formats.npy import load_npy
from eigenstream.store.labels import Spellings, is_ignored, number_in
from eigenstream.store.text import lines

SUFFIXES = (".npy", ".parquet", ".txt")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_COMMA = re.compile(r"[-+]?[0-9.]+([,; \t]+[-+]?[0-9.]+)+")
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")


def classes_of(labels: NDArray[Any], weights: torch.Tensor | None = None) -> Classes:
    """A label of −100 is no class, and neither is one whose rows all have no weight."""
    labels = labels.reshape(-1)
    counted = np.ones(len(labels), bool) if labels.dtype.kind in "Uub" else labels != IGNORED_LABEL
    if weights is not None and len(weights) == len(labels):
        counted &= weights.numpy() > 0
    index = np.full(len(labels), -1)
    distinct, index[counted] = np.unique(labels[counted], return_inverse=True)
    return Classes(tuple(distinct.tolist()), torch.from_numpy(index))


def read_targets(
    paths: Sequence[Path],
    column: str | None,
    task: str,
    count: int,
    weights: torch.Tensor | None = None,
) -> Targets:
    """Integers and strings are labels and floats are regression targets, unless `task` says."""
    values, path = _joined(paths, column, "target"), paths[0]
    if task == "multi-label":
        return _flags(_one_a_row(_split(values, path), count, path, "target"), path)
    if _all_text(paths):
        values = _typed(values, path, task)
    values = _finite(_one_a_row(values, count, path, "target"), path, words=task != "regress")
    if task == "regress" or (task == "auto" and values.dtype.kind == "f"):
        return tensor_of(values).double()
    return _classes(values, path, weights)


def read_labels(
    paths: Sequence[Path],
    column: str | None,
    known: Sequence[Label],
    count: int,
    weights: torch.Tensor | None = None,
) -> Classes:
    """Labels as an index into the `known` ones, however they were saved, and then any others."""
    values = _one_a_row(_joined(paths, column, "target"), count, paths[0], "target")
    found = _classes(_finite(values, paths[0], words=True), paths[0], weights)
    labels = tuple(map(Spellings(known).label_of, found.labels))
    every = tuple(dict.fromkeys([*known, *labels]))
    return Classes(every, Classes(labels, found.index).among(every))


def read_weights(paths: Sequence[Path], column: str | None, count: int) -> torch.Tensor:
    values, path = _joined(paths, column, "weight"), paths[0]
    values = _numbers(values, path, "a weight")
    if (values := _one_a_row(values, count, path, "weight")).size != count:
        raise InputError(f"{path} has {values.size // count:,} weights a row, not one")
    try:
        weights = checked_weights(torch.from_numpy(values.astype(np.float64).reshape(-1)), count)
        refuse_weightless(weights)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return weights


def _all_text(paths: Sequence[Path]) -> bool:
    return all(path.suffix.lower() == ".txt" for path in paths)


def _joined(paths: Sequence[Path], column: str | None, noun: str) -> NDArray[Any]:
    parts = [_read(path, column, noun) for path in paths]
    if len({(part.shape[1:], part.dtype.kind == "U") for part in parts}) > 1:
        raise InputError(f"{paths[0]} and the other {noun} files differ in shape or kind")
    return np.concatenate(parts)


def _one_a_row(values: NDArray[Any], count: int, path: Path, noun: str) -> NDArray[Any]:
    """Rows lose their leading axes, and so do their targets."""
    if values.size and count in (values.size, values[..., 0].size):
        return values.reshape(count, -1)
    if len(values) != count or not values.size:
        raise InputError(f"there are {count:,} rows but {len(values):,} {noun}s in {path}")
    return values


def _finite(values: NDArray[Any], path: Path, *, words: bool) -> NDArray[Any]:
    if values.dtype.kind not in ("fiubU" if words else "fiub"):
        raise InputError(f"{path} holds {values.dtype} values, which cannot be these targets")
    if values.dtype.kind == "f" and not (finite := np.isfinite(values).all(-1)).all():
        raise InputError(f"{path}: the target of row {finite.argmin()} is NaN or infinite")
    return values


def _classes(values: NDArray[Any], path: Path, weights: torch.Tensor | None) -> Classes:
    kind = values.dtype.kind
    if values.size != len(values) or (kind == "f" and (values % 1).any()):
        others = "regress or multi-label" if values.size != len(values) else "regress"
        raise InputError(f"{path} needs one integer or string label a row, or --task {others}")
    if kind == "U":
        ignored = np.isin(values, [*filter(is_ignored, np.unique(values).tolist())]).reshape(-1)
        weights = torch.from_numpy(~ignored) * (1 if weights is None else weights)
    classes = classes_of(values if kind == "U" else values.astype(np.int64), weights)
    if not classes.labels:
        raise InputError(f"{path}: no row counts, as each has the label -100 or no weight")
    return classes


def _flags(values: NDArray[Any], path: Path) -> torch.Tensor:
    if values.ndim != 2 or values.shape[1] < 2:
        raise InputError(f"{path} needs two or more flags a row for multi-label targets")
    values = _numbers(values, path, "a flag of 0 or 1")
    if len(wrong := np.argwhere((values != 0) & (values != 1))):
        row, place = wrong[0]
        raise InputError(f"{path}: row {row} has {values[row, place]}, not a flag of 0 or 1")
    return torch.from_numpy(values.astype(np.float32))


def _split(values: NDArray[Any], path: Path) -> NDArray[Any]:
    """A line of text holds a row's flags, with commas, semicolons or spaces between them."""
    if values.dtype.kind != "U" or values.ndim > 1:
        return values
    rows = [_SEPARATOR.split(line) for line in values.tolist()]
    if other := next((n for n, row in enumerate(rows) if len(row) != len(rows[0])), None):
        raise InputError(f"{path}: row {other} has {len(rows[other])} flags, not {len(rows[0])}")
    return np.array(rows, str)


def _numbers(values: NDArray[Any], path: Path, meant: str) -> NDArray[Any]:
    if values.dtype.kind == "U":
        words = dict.fromkeys(values.reshape(-1).tolist())
        if (word := next((word for word in words if number_in(word) is None), None)) is not None:
            hint = "; write no decimal comma" if _COMMA.fullmatch(word) else ""
            raise InputError(f"{path} has {word!r}, which is not {meant}{hint}")
        return values.astype(np.float64)
    if values.dtype.kind not in "fiub":
        raise InputError(f"{path} holds {values.dtype} values, and none can be {meant}")
    return values


def _read(path: Path, column: str | None, noun: str) -> NDArray[Any]:
    match path.suffix.lower():
        case ".npy":
            array = np.atleast_1d(load_npy(path))
            return np.char.decode(array) if array.dtype.kind == "S" else array
        case ".parquet":
            return _read_parquet(path, column, noun)
        case ".txt":
            return np.array([line.strip() for _, line in lines(path)], str)
    raise InputError(f"{path} is not a .npy, .parquet or .txt file")


def _typed(words: NDArray[np.str_], path: Path, task: str) -> NDArray[Any]:
    distinct = np.unique(words).tolist()
    if all(_INTEGER.fullmatch(word) for word in distinct):
        return words.astype(np.int64)
    if task != "regress":  # it is at home among words too
        distinct = [word for word in distinct if word != str(IGNORED_LABEL)]
    others = [word for word in distinct if number_in(word) is None]
    if task != "classify" and (comma := next(filter(_COMMA.fullmatch, others), None)):
        hint = "one number a line, with no decimal comma, or flags with --task multi-label"
        raise InputError(f"{path} has {comma!r}: {hint}")
    if task == "classify" or len(others) == len(distinct):
        return words
    if others:
        raise InputError(
            f"{path} mixes numbers with {others[0]!r}; if all are labels, pass --task classify"
        )
    padded = task == "auto" and all(word.isdigit() for word in distinct)  # such as 007
    return words if padded else words.astype(np.float64)


def _read_parquet(path: Path, column: str | None, noun: str) -> NDArray[Any]:
    from eigenstream.store.formats.parquet import opened

    with opened(path) as file:
        names = file.schema_arrow.names
        if column not in names and (column or len(names) > 1):
            raise InputError(f"{path}: pass --{noun}-column with one of {', '.join(names)}")
        values = file.read([column or names[0]]).column(0).to_pylist()
    if None in values:
        raise InputError(f"{path}: row {values.index(None)} has no {noun}")
    try:
        return np.array(values, float if values and isinstance(values[0], Decimal) else None)
    except ValueError as error:
        raise InputError(f"{path}: the {noun}s differ in length") from error
