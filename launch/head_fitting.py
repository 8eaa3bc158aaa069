"""From the flags of `fit-head` to a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.heads.class_weights import class_weights
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.targets import Classes, Label, refuse_one_class
from eigenstream.core.subspace.result import Subspace
from eigenstream.launch import fitting, job_names
from eigenstream.launch.class_weights import class_weight_from
from eigenstream.launch.cluster import Plan
from eigenstream.launch.options import HeadFlags, LabelFlags, Launch, ModelFlags
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.streams import heads_of, stream_name
from eigenstream.launch.target_files import TargetFiles
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.store.atomic import check_not_among
from eigenstream.store.corpus_labels import survey
from eigenstream.store.dataset import Dataset
from eigenstream.store.documents import Labelling, documents
from eigenstream.store.identity import fingerprint
from eigenstream.store.results import ROWS_STREAM, Result, load
from eigenstream.store.targets import read_targets
from eigenstream.worker.tasks.head import HeadTask
from eigenstream.worker.tasks.probes import ProbeTask


def plan_head(
    patterns: Sequence[str] | None,
    reading: RowFlags,
    flags: TargetFlags,
    head: HeadFlags,
    passes: int | None,
    launch: Launch,
    out: Path,
) -> Plan:
    if not patterns:
        raise InputError("give row files with --targets, or --model with --text and --layers")
    dataset = Dataset.open(patterns, reading.selection())
    files, subspace = TargetFiles(flags), _basis(head)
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
        _settings(head, labels, outputs, launch),
        width=len(subspace.components) if subspace else dataset.width,
        source=subspace.fingerprint if subspace else "",
    )
    weighing = [(len(files.weights), flags.weight_column)] if files.weights else []
    data = fingerprint(paths, reading.column, flags.target_column, passes, *weighing)
    fit = HeadTask(dataset, targets, settings, subspace, passes, weights)
    plan = fitting.plan_over_rows(fit, job_names.of_head(settings), data, out)
    subspaces = {ROWS_STREAM: subspace} if subspace else {}
    return replace(plan, finish=partial(_completed, subspaces, ()))


def plan_probes(
    rows: Sequence[str] | None,
    source: ModelFlags,
    flags: LabelFlags,
    head: HeadFlags,
    launch: Launch,
    out: Path,
) -> Plan:
    if head.loss == "cross-entropy":
        raise InputError("cross-entropy takes many passes, and --model makes one; use row files")
    model, paths = fitting.model_and_corpus(rows, source.model, source.text, source.layers, out)
    labelling = Labelling(flags.label_field, flags.weight_field)
    text = replace(fitting.text_options(source), labelling=labelling)
    split = fitting.SplitOptions(source.parts, source.head_width)
    layers = [split.layer(pattern, source.on) for pattern in source.layers or ()]
    subspaces = _bases(head.basis, out)
    corpus = (each for path in paths for each in documents(path, text.field, None, labelling))
    labels = survey(corpus, head.task)
    if labels.by_word and flags.pool:
        raise InputError("--pool is for a label a document, and these records have one a word")
    if labels.names and launch.expect > 1:
        raise InputError("sites may not all see the same names, so give multi-label flags instead")
    pool = None if labels.by_word else flags.pool or "mean"
    settings = _settings(head, labels.classes, labels.outputs, launch)
    every_label = launch.expect == 1 and not (
        text.max_tokens or text.skip_first or text.skip_tokens
    )
    if settings.class_weight == "balanced" and every_label:  # as numbers, it needs one memory only
        factors = class_weights("balanced", labels.classes, labels.counts).tolist()
        settings = replace(settings, class_weight=tuple(zip(labels.classes, factors, strict=True)))
    task = ProbeTask(model, paths, layers, text, labels, settings, pool, subspaces or None)
    name = job_names.of_probes(settings, layers, pool, subspaces.values())
    plan = fitting.plan_over_corpus(task, name, None, out)
    return replace(plan, finish=partial(_completed, subspaces, labels.names))


def _bases(path: Path | None, out: Path) -> dict[str, Subspace]:
    if path is None:
        return {}
    check_not_among(out, [path])
    result = load(path)
    return {name: result.subspace(name) for name in result}


def _basis(head: HeadFlags) -> Subspace | None:
    if head.basis is None:
        return None
    result = load(head.basis)
    return result.subspace(stream_name(result, head.stream))


def _settings(
    head: HeadFlags, classes: Sequence[Label], outputs: int, launch: Launch
) -> HeadSettings:
    """All but the features' width and source."""
    if outputs and head.class_weight:
        raise InputError("--class-weight needs one class label a row; see --task")
    alone = launch.expect == 1
    class_weight = class_weight_from(head.class_weight or (), classes, alone=alone)
    if alone and not outputs:
        given = {} if class_weight == "balanced" else dict(class_weight)
        if not (counted := [label for label in classes if given.get(label, 1)]):
            raise InputError("every class weight is zero")
        refuse_one_class(counted)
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


def _completed(
    subspaces: Mapping[str, Subspace], names: tuple[Label, ...], result: Result
) -> Result:
    """With what the server never saw: each head's subspace, and any names of its flags."""
    heads = {
        stream: replace(head, subspace=subspaces.get(stream), labels=names or head.labels)
        for stream, head in heads_of(result).items()
    }
    return Result(heads, result.layers, result.lacking, result.idle)
