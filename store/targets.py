"""Labels or regression targets, one a row, from .npy, Parquet or text files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import IGNORED_LABEL, Classes, Targets
from eigenstream.store.arrays import load_npy, tensor_of
from eigenstream.store.text import lines

SUFFIXES = (".npy", ".parquet", ".txt")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_COMMA = re.compile(r"[-+]?[0-9.]+([,; \t]+[-+]?[0-9.]+)+")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[-+]?inf|nan", re.IGNORECASE)


def classes_of(labels: NDArray[Any], weights: torch.Tensor | None = None) -> Classes:
    """A label of −100 is no class, and neither is one whose rows all have no weight."""
    labels = labels.reshape(-1)
    counted = np.ones(len(labels), bool) if labels.dtype.kind in "Uub" else labels != IGNORED_LABEL
    if weights is not None and len(weights) == len(labels):
        counted &= weights.numpy() > 0
    index = np.full(len(labels), -1)
    distinct, index[counted] = np.unique(labels[counted], return_inverse=True)
    return Classes(tuple(distinct.tolist()), torch.from_numpy(index))


def read_targets(paths: Sequence[Path], column: str | None, task: str, count: int) -> Targets:
    """Integers and strings are labels and floats are regression targets, unless `task` says."""
    parts = [_read(path, column) for path in paths]
    if all(path.suffix.lower() == ".txt" for path in paths):
        values = _typed(np.concatenate(parts), paths[0], task)
    elif len({(part.shape[1:], part.dtype.kind == "U") for part in parts}) == 1:
        values = np.concatenate(parts)
    else:
        raise InputError(f"{paths[0]} and the other target files differ in shape or kind")
    # Rows lose their leading axes, and so do their targets.
    if values.size == count or values[..., 0].size == count:
        values = values.reshape(count, -1)
    if len(values) != count:
        raise InputError(f"there are {count:,} rows but {len(values):,} targets in {paths[0]}")
    kind = values.dtype.kind
    if kind not in "fiubU" or (task == "regress" and kind == "U"):
        raise InputError(f"{paths[0]} holds {values.dtype} values, which cannot be these targets")
    if kind == "f" and not (finite := np.isfinite(values).all(-1)).all():
        raise InputError(f"{paths[0]}: the target of row {finite.argmin()} is NaN or infinite")
    if task == "regress" or (task == "auto" and kind == "f"):
        return tensor_of(values).double()
    if values.size != count or (kind == "f" and (values % 1).any()):
        raise InputError(f"{paths[0]} needs one integer or string label a row, or --task regress")
    return classes_of(values if kind == "U" else values.astype(np.int64))


def _read(path: Path, column: str | None) -> NDArray[Any]:
    match path.suffix.lower():
        case ".npy":
            array = np.atleast_1d(load_npy(path))
            return np.char.decode(array) if array.dtype.kind == "S" else array
        case ".parquet":
            return _read_parquet(path, column)
        case ".txt":
            return np.array([line.strip() for _, line in lines(path)], str)
    raise InputError(f"{path} is not a .npy, .parquet or .txt file")


def _typed(words: NDArray[np.str_], path: Path, task: str) -> NDArray[Any]:
    distinct = np.unique(words).tolist()
    numbers = [word for word in distinct if _NUMBER.fullmatch(word)]
    if all(_INTEGER.fullmatch(word) for word in distinct):
        return words.astype(np.int64)
    if task != "classify" and (comma := next(filter(_COMMA.fullmatch, distinct), None)):
        raise InputError(f"{path} has {comma!r}: one number a line, with no decimal comma")
    if task == "classify" or not numbers:
        return words
    if len(numbers) < len(distinct):
        word = next(word for word in distinct if not _NUMBER.fullmatch(word))
        raise InputError(
            f"{path} mixes numbers with {word!r}; if all are labels, pass --task classify"
        )
    padded = task == "auto" and all(word.isdigit() for word in distinct)  # such as 007
    return words if padded else words.astype(np.float64)


def _read_parquet(path: Path, column: str | None) -> NDArray[Any]:
    from eigenstream.store.parquet import opened

    with opened(path) as file:
        names = file.schema_arrow.names
        if column not in names and (column or len(names) > 1):
            raise InputError(f"{path}: pass --target-column with one of {', '.join(names)}")
        values = file.read([column or names[0]]).column(0).to_pylist()
    if None in values:
        raise InputError(f"{path}: row {values.index(None)} has no target")
    try:
        return np.array(values)
    except ValueError as error:
        raise InputError(f"{path}: the targets differ in length") from error
