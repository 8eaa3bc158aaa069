"""The `evaluate` command."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.heads import metrics
from eigenstream.core.heads.result import Head
from eigenstream.core.linalg.precision import refuse_non_finite
from eigenstream.launch import head_words as words
from eigenstream.launch.console import say
from eigenstream.launch.hosting import tune_malloc
from eigenstream.launch.progress import showing_progress
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.streams import stream_name
from eigenstream.launch.tables import table
from eigenstream.launch.target_files import TargetFiles
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.store.dataset import Dataset
from eigenstream.store.results import load
from eigenstream.store.targets import read_labels, read_targets
from eigenstream.worker.tasks.shards import device_for

_PIECE_VALUES = 1 << 21  # of rows or of scores, whichever are wider
_UNSEEN_LISTED = 10  # a column of ids, given as the targets, has a class for every row
# The heading and the form of each figure that is printed.
_SHOWN: dict[str, tuple[str, Callable[[Any], str]]] = {
    "label": ("label", str),
    "target": ("target", str),
    "rows": ("rows", "{:,}".format),
    "accuracy": ("accuracy", words.share),
    "exact_match_accuracy": ("exact-match accuracy", words.share),
    "balanced_accuracy": ("balanced accuracy", words.share),
    "majority_share": ("majority share", words.share),
    "precision": ("precision", words.share),
    "recall": ("recall", words.share),
    "f1": ("F1", words.share),
    "log_loss": ("log-loss", words.figure),
    "r2": ("R²", words.figure),
    "rmse": ("RMSE", lambda value: words.UNKNOWN if value is None else f"{value:.4g}"),
}


def evaluate_head(
    path: Path,
    stream: str | None,
    patterns: Sequence[str],
    reading: RowFlags,
    flags: TargetFlags,
    *,
    as_json: bool,
) -> None:
    result, dataset = load(path), Dataset.open(patterns, reading.selection())
    head = result.head(stream_name(result, stream))
    figures = _measured(head, dataset, *_prepared(head, flags, dataset.count))
    if unseen := figures.get("unseen_labels"):
        rows = f"{figures['unseen_rows']:,} of {figures['rows']:,} rows"
        say(
            f"warning: the head never saw {listed([str(label) for label in unseen])}: "
            f"{rows} count as wrong for that, and are left out of the log-loss"
        )
    if head.labels and head.logit_scale is None:
        say("warning: there is no log-loss, as this head has no record of its scores' scale")
    if as_json:
        print(json.dumps(figures))
    else:
        _show(head, figures)


def _prepared(head: Head, flags: TargetFlags, count: int) -> tuple[metrics.Metrics, Tensor, Tensor]:
    """Empty sums, the targets as they take them, and weights that are zero for a skipped row."""
    files = TargetFiles(flags)
    weights = files.read_weights(count)
    weights = torch.ones(count, dtype=torch.float64) if weights is None else weights
    if head.task == "classify":
        classes = read_labels(files.targets, flags.target_column, head.labels, count, weights)
        counted = weights * (classes.index >= 0)
        return metrics.ClassMetrics(head, classes.labels), classes.index, counted
    targets = read_targets(files.targets, flags.target_column, head.task, count)
    assert isinstance(targets, Tensor)
    if targets.shape[1:] != head.bias.shape:
        found = f"{files.targets[0]} has {targets[0].numel():,} a row"
        raise InputError(f"the head gives {len(head.bias):,} targets, but {found}")
    kind = metrics.FlagMetrics if head.multilabel else metrics.RegressionMetrics
    return kind(head), targets, weights


def _measured(
    head: Head, dataset: Dataset, sums: metrics.Metrics, targets: Tensor, weights: Tensor
) -> metrics.Figures:
    tune_malloc()
    device, done = device_for(0), 0
    size = max(512, _PIECE_VALUES // max(dataset.width, len(head.weight)))
    with showing_progress(lambda: ("evaluating", done), dataset.count):
        for piece in dataset.pieces(size):
            own = slice(*piece.runs[0])
            piece.rows[weights[own] == 0] = 0  # padding may hold anything
            scores = head.scores(rows := piece.rows.to(device))
            with dataset.naming_rows(piece):
                refuse_non_finite(rows, scores)
            sums.add(scores, targets[own], weights[own])
            done = own.stop
    return sums.figures()


def _show(head: Head, figures: metrics.Figures) -> None:
    def cells(found: metrics.Figures) -> dict[str, str]:
        return {_SHOWN[key][0]: _SHOWN[key][1](found[key]) for key in found if key in _SHOWN}

    console = Console()
    console.print(table(["task", words.task(head)], cells(figures).items()))
    each = figures.get("classes") or figures.get("labels") or figures["targets"]
    rows = [cells(one) for one in each[: len(head.weight) + _UNSEEN_LISTED]]
    console.print()
    console.print(table(list(rows[0]), (list(row.values()) for row in rows)))
