"""From the flags of `fit-head` to a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Classes, Label
from eigenstream.core.subspace.result import Subspace
from eigenstream.launch import job_names
from eigenstream.launch.class_weights import class_weight_from
from eigenstream.launch.cluster import Plan
from eigenstream.launch.fitting import plan_over_rows
from eigenstream.launch.options import HeadFlags, Launch, TargetFlags
from eigenstream.launch.streams import stream_name
from eigenstream.launch.target_files import TargetFiles
from eigenstream.store.atomic import check_not_among
from eigenstream.store.dataset import Dataset, fingerprint
from eigenstream.store.results import ROWS_STREAM, Result, load
from eigenstream.store.targets import read_targets
from eigenstream.worker.tasks.head import HeadTask


def plan_head(
    patterns: Sequence[str] | None,
    column: str | None,
    flags: TargetFlags,
    head: HeadFlags,
    passes: int | None,
    launch: Launch,
    out: Path,
) -> Plan:
    if not patterns:
        raise InputError("give row files with --targets, or --model with --text and --layers")
    dataset, files, subspace = Dataset.open(patterns, column), TargetFiles(flags), _basis(head)
    paths = [*dataset.paths, *files.targets, *files.weights]
    check_not_among(out, paths)
    task = "classify" if head.task == "auto" and head.loss == "cross-entropy" else head.task
    weights = files.read_weights(dataset.count)
    targets = read_targets(files.targets, flags.target_column, task, dataset.count, weights)
    if task == "multi-label" and launch.expect == 1:
        assert isinstance(targets, Tensor)
        counted = targets if weights is None else targets[weights > 0]
        if (counted == counted[0]).all():
            raise InputError("every row has the same flags, so there is nothing to tell apart")
    labels, outputs = (targets.labels, 0) if isinstance(targets, Classes) else ((), len(targets.T))
    settings = replace(
        _settings(head, labels, outputs, launch, weighted=weights is not None),
        width=len(subspace.components) if subspace else dataset.width,
        source=subspace.fingerprint if subspace else "",
    )
    weighing = [(len(files.weights), flags.weight_column)] if files.weights else []
    data = fingerprint(paths, column, flags.target_column, passes, *weighing)
    fit = HeadTask(dataset, targets, settings, subspace, passes, weights)
    plan = plan_over_rows(fit, job_names.of_head(settings), data, out)
    return replace(plan, finish=partial(_completed, {ROWS_STREAM: subspace} if subspace else {}))


def _basis(head: HeadFlags) -> Subspace | None:
    if head.basis is None:
        return None
    result = load(head.basis)
    return result.subspace(stream_name(result, head.stream))


def _settings(
    head: HeadFlags, classes: Sequence[Label], outputs: int, launch: Launch, *, weighted: bool
) -> HeadSettings:
    """All but the features' width and source."""
    if outputs and head.class_weight:
        raise InputError("--class-weight needs one class label a row; see --task")
    if weighted and head.memory == "selected":
        raise InputError("the selected memory fits its samples exactly, so it takes no weights")
    alone = launch.expect == 1
    class_weight = class_weight_from(head.class_weight or (), classes, alone=alone)
    if alone and not outputs:
        given = {} if class_weight == "balanced" else dict(class_weight)
        refuse_one_class([label for label in classes if given.get(label, 1)])
    return HeadSettings(
        width=1,
        outputs=outputs,
        loss=head.loss,
        memory=head.memory,
        ridge=head.ridge,
        multilabel=head.task == "multi-label",
        class_weight=class_weight,
        private=launch.server is not None,
    )


def refuse_one_class(classes: Sequence[Label]) -> None:
    if len(classes) < 2:
        found = f"a single class, {classes[0]!r}" if classes else "no class"
        raise InputError(f"the rows that count have {found}, and a classifier needs two")


def _completed(subspaces: Mapping[str, Subspace], result: Result, **known: Any) -> Result:
    """With what the server never saw of each head."""
    heads = {n: replace(result.head(n), subspace=subspaces.get(n), **known) for n in result}
    return Result(heads, result.layers, result.lacking, result.idle)
