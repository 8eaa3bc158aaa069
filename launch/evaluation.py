"""The `evaluate` command."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.heads import metrics
from eigenstream.core.heads.result import NO_SCALE, Head
from eigenstream.core.heads.targets import Classes
from eigenstream.core.linalg.precision import refuse_non_finite
from eigenstream.launch import head_words as words
from eigenstream.launch.console import counted, say
from eigenstream.launch.progress import showing_progress
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.streams import stream_name
from eigenstream.launch.tables import table
from eigenstream.launch.target_files import LabelledRows
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.store.dataset import Dataset
from eigenstream.store.formats import describe
from eigenstream.store.malloc import tune_malloc
from eigenstream.store.results import load
from eigenstream.store.targets.survey import Reading, RowTargets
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
    result = load(path)
    head = result.head(stream_name(result, stream))
    files = LabelledRows(patterns, reading, flags, result)
    known, names = head.labels, result.targets
    if head.multilabel:
        known, names = (), tuple(label for label in head.labels if isinstance(label, str))
    with files.fingerprint().unchanged():
        targets, note = files.read(Reading(head.task, known=known, names=names))
        figures = _measured(head, files.dataset, targets)
    for own, name in zip(figures.get("targets", ()), names, strict=False):
        own["target"] = name
    vectorless = targets.counted - figures["rows"]
    skipped = f"; skipped {counted(vectorless, 'row')} with no vector" if vectorless else ""
    figures["skipped_rows"] = targets.missing + vectorless
    say(f"read {describe(files.dataset.files)}; {note}{skipped}")
    if unseen := figures.get("unseen_labels"):
        rows = f"{figures['unseen_rows']:,} of {figures['rows']:,} rows"
        say(
            f"warning: the head never saw {listed([str(label) for label in unseen])}: "
            f"{rows} count as wrong for that, and are left out of the log-loss"
        )
    if head.labels and head.logit_scale is None:
        say(f"warning: there is no log-loss, as {NO_SCALE}")
    if as_json:
        print(json.dumps(figures))
    else:
        _show(head, figures)


def _measured(head: Head, dataset: Dataset, targets: RowTargets) -> metrics.Figures:
    tune_malloc()
    sums, device, done = _empty_sums(head, targets), device_for(0), 0
    size = max(512, _PIECE_VALUES // max(dataset.width, len(head.weight)))
    with showing_progress(lambda: ("evaluating", done), targets.counted):
        for piece in dataset.pieces(size):
            with dataset.naming_rows(piece), targets.beside(piece) as batch:
                scores = head.scores(rows := batch.rows.to(device))
                refuse_non_finite(rows, scores)
            true = batch.targets.index if isinstance(batch.targets, Classes) else batch.targets
            weights = torch.ones(len(rows)) if batch.weights is None else batch.weights
            sums.add(scores, true, weights)
            done += len(rows)
    if not done:
        raise InputError(f"{dataset.paths[0]}: no row has both a vector and a target")
    return sums.figures()


def _empty_sums(head: Head, targets: RowTargets) -> metrics.Metrics:
    if head.task == "classify":
        return metrics.ClassMetrics(head, targets.labels)
    if targets.outputs != len(head.bias):
        found = f"there are {targets.outputs:,} for each row"
        raise InputError(f"the head gives {len(head.bias):,} targets, but {found}")
    return metrics.FlagMetrics(head) if head.multilabel else metrics.RegressionMetrics(head)


def _show(head: Head, figures: metrics.Figures) -> None:
    def cells(found: metrics.Figures) -> dict[str, str]:
        return {_SHOWN[key][0]: _SHOWN[key][1](found[key]) for key in found if key in _SHOWN}

    console = Console()
    console.print(table(["task", words.task(head)], cells(figures).items()))
    each = figures.get("classes") or figures.get("labels") or figures["targets"]
    rows = [cells(one) for one in each[: len(head.weight) + _UNSEEN_LISTED]]
    console.print()
    console.print(table(list(rows[0]), (list(row.values()) for row in rows)))
