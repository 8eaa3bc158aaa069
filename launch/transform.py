"""The `transform` command."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.heads.result import Head
from eigenstream.core.linalg.precision import all_finite, refuse_non_finite
from eigenstream.core.subspace.result import Subspace
from eigenstream.launch.console import say
from eigenstream.launch.progress import showing_progress
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.streams import stream_name
from eigenstream.store.atomic import check_not_among, check_writable
from eigenstream.store.dataset import Dataset
from eigenstream.store.formats import describe
from eigenstream.store.identity import fingerprint
from eigenstream.store.malloc import tune_malloc
from eigenstream.store.outputs import Columns, write_mapped
from eigenstream.store.results import load
from eigenstream.worker.tasks.shards import device_for


@dataclass(frozen=True)
class TransformOptions:
    """What `transform` writes for each row."""

    whiten: bool
    normalize: bool
    rank: int | None
    dtype: str | None
    scores: bool
    probabilities: bool


def transform_rows(
    path: Path,
    stream: str | None,
    patterns: Sequence[str],
    reading: RowFlags,
    options: TransformOptions,
    out: Path,
) -> None:
    began, result = time.monotonic(), load(path)
    check_writable(out)
    dataset = Dataset.open(patterns, reading.selection(fitted=result))
    reading.warn_of_other_vectors(dataset.files, result)
    watching = fingerprint(dataset.paths).unchanged()
    check_not_among(out, dataset.paths)
    tune_malloc()
    model, device, done = result[stream_name(result, stream)], device_for(0), 0
    _check_options(model, options)
    if isinstance(model, Subspace) and options.rank is not None:
        model = model.truncated(options.rank)

    def mapper(rows: Tensor) -> NDArray[Any]:
        nonlocal done
        done += len(rows)
        return _mapped(model, rows.to(device), options)

    with showing_progress(lambda: ("transforming", done), dataset.count):
        skipped = write_mapped(dataset, mapper, out, _columns(model, options), watching)
    if isinstance(model, Head) and _lacks_names(model, options, out):
        say(f"the labels, in order, are {json.dumps(model.labels, ensure_ascii=False)}")
    blank = f", {skipped:,} of them missing and left blank" if skipped else ""
    read = f"{dataset.count:,} rows{blank} ({describe(dataset.files)})"
    say(f"{read} in {time.monotonic() - began:.1f} s; wrote {out}")


def _check_options(model: Subspace | Head, options: TransformOptions) -> None:
    if isinstance(model, Head) and (options.whiten or options.rank is not None):
        raise InputError("--whiten and --rank are for a subspace, and this result is a head")
    if options.probabilities and isinstance(model, Subspace):
        raise InputError("--probabilities is for a classifier, and this result is a subspace")
    if options.probabilities and (options.scores or options.normalize):
        raise InputError("--probabilities goes with neither --scores nor --normalize")


def _columns(model: Subspace | Head, options: TransformOptions) -> Columns:
    if isinstance(model, Subspace):
        return None
    return tuple(map(str, model.labels)) if options.probabilities else "prediction"


def _lacks_names(head: Head, options: TransformOptions, out: Path) -> bool:
    """Whether the output has a number for each label, and does not say which is which."""
    return out.suffix.lower() == ".npy" if options.probabilities else head.multilabel


def _mapped(model: Subspace | Head, rows: Tensor, options: TransformOptions) -> NDArray[Any]:
    if isinstance(model, Subspace):
        values = model.transform(rows, whiten=options.whiten)
    else:
        values = model.scores(rows)
    refuse_non_finite(rows, values)
    if isinstance(model, Head) and options.probabilities:
        values = model.probabilities(values)
    elif isinstance(model, Head) and model.labels and not options.scores:
        return model.labels_of(values)
    if options.normalize:
        lengths = torch.linalg.vector_norm(values, dim=1, keepdim=True, dtype=torch.float64)
        values = torch.where(lengths > 0, values / lengths, 0).to(values.dtype)
    values = values.to(getattr(torch, options.dtype) if options.dtype else values.dtype)
    if not all_finite(values):
        raise InputError(f"the output overflows {values.dtype}; use a wider --dtype, or --whiten")
    return values.numpy(force=True)
