"""From the flags of `fit` and `fit-head` to a plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from eigenstream.core.errors import InputError
from eigenstream.core.heads.result import Head
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import HeadSettings, SubspaceSettings
from eigenstream.launch.cluster import Plan, fastest_workers, run
from eigenstream.launch.options import Launch
from eigenstream.proto.access import Access
from eigenstream.store import targets as target_files
from eigenstream.store import text as text_files
from eigenstream.store.atomic import check_not_among
from eigenstream.store.dataset import Dataset, find_files, fingerprint
from eigenstream.store.results import ROWS_STREAM, Result
from eigenstream.worker.capture.layers import Layer
from eigenstream.worker.tasks.head import HeadTask
from eigenstream.worker.tasks.model import ModelTask, TextOptions
from eigenstream.worker.tasks.subspace import SubspaceTask

__all__ = ["HeadOptions", "TextOptions", "Wish", "fit_head", "fit_model", "fit_rows"]


@dataclass(frozen=True)
class Wish:
    """A subspace's settings, before the rows' width is known."""

    rank: float
    max_rank: int = 256
    method: str = "auto"
    center: bool = True
    rule: str = "summary"
    step: float | None = None
    half_life: float | None = None
    max_age: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.rank < math.inf or (self.rank > 1 and self.rank % 1):
            raise InputError(f"--rank takes a whole number or a share below 1, not {self.rank:g}")

    def __call__(self, width: int, dtype: torch.dtype) -> SubspaceSettings:
        rest = {key: value for key, value in vars(self).items() if not key.endswith("rank")}
        rank, share = (min(self.max_rank, width), self.rank) if self.rank < 1 else (self.rank, None)
        return SubspaceSettings(width, int(rank), share, float64=dtype == torch.float64, **rest)


@dataclass(frozen=True)
class HeadOptions:
    loss: str
    task: str
    ridge: float | None
    memory: str
    passes: int | None
    subspace: Subspace | None


def fit_rows(
    patterns: Sequence[str] | None, column: str | None, wish: Wish, launch: Launch, access: Access
) -> None:
    if not patterns:
        raise InputError("give row files, or --model with --text and --layers")
    dataset = Dataset.open(patterns, column)
    check_not_among(launch.out, dataset.paths)
    task = SubspaceTask(dataset, wish(dataset.width, dataset.dtype))
    run(_plan(task, dataset, fingerprint(dataset.paths, column)), launch, access)


def fit_head(
    patterns: Sequence[str],
    column: str | None,
    target_patterns: Sequence[str],
    target_column: str | None,
    wish: HeadOptions,
    launch: Launch,
    access: Access,
) -> None:
    dataset, subspace = Dataset.open(patterns, column), wish.subspace
    paths = find_files(target_patterns, target_files.SUFFIXES)
    check_not_among(launch.out, [*dataset.paths, *paths])
    kind = "classify" if wish.loss == "cross-entropy" and wish.task == "auto" else wish.task
    targets = target_files.read_targets(paths, target_column, kind, dataset.count)
    settings = HeadSettings(
        width=len(subspace.components) if subspace else dataset.width,
        outputs=targets.shape[1] if isinstance(targets, torch.Tensor) else 0,
        loss=wish.loss,
        memory=wish.memory,
        ridge=wish.ridge,
        source=subspace.fingerprint if subspace else "",
    )

    def with_subspace(result: Result) -> Result:
        head = result[ROWS_STREAM]
        assert isinstance(head, Head)
        return Result({ROWS_STREAM: replace(head, subspace=subspace)})

    data = fingerprint([*dataset.paths, *paths], column, target_column, wish.passes)
    task = HeadTask(dataset, targets, settings, subspace, wish.passes)
    run(replace(_plan(task, dataset, data), finish=with_subspace), launch, access)


def fit_model(
    rows: Sequence[str] | None,
    model: str | None,
    patterns: Sequence[str] | None,
    layers: Sequence[str] | None,
    side: str,
    reading: TextOptions,
    wish: Wish,
    launch: Launch,
    access: Access,
) -> None:
    if rows or not (model and patterns and layers):
        raise InputError("--model, --text and --layers go together, and without row files")
    if wish.rule == "plain":
        raise InputError("the plain rule is for row files")
    paths = find_files(patterns, text_files.SUFFIXES)
    check_not_among(launch.out, paths)
    weights = sorted(
        path for path in Path(model).glob("*") if path.suffix in (".safetensors", ".bin")
    )
    weights = [path for path in weights if path.resolve() != launch.out.resolve()]
    task = ModelTask(model, paths, [Layer(pattern, on=side) for pattern in layers], reading, wish)
    plan = Plan(
        task=task,
        settings=repr((wish, layers, side)),
        data=fingerprint([*paths, *weights], model, reading),
        shape=f"{sum(path.stat().st_size for path in paths):,} bytes of text",
        rows=reading.max_tokens,
        workers=max(torch.cuda.device_count(), 1),
    )
    run(plan, launch, access)


def _plan(task: SubspaceTask | HeadTask, dataset: Dataset, data: str) -> Plan:
    nbytes = dataset.count * dataset.width * dataset.dtype.itemsize
    return Plan(
        task=task,
        settings=repr(task.settings),
        data=data,
        shape=f"{dataset.count:,} rows of width {dataset.width}",
        rows=dataset.count,
        workers=fastest_workers(nbytes, seekable=dataset.seekable),
    )
