"""From the flags of `fit-head` to a plan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.core.heads.class_weights import balanced
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.fit import PASSES_TO_VALIDATE
from eigenstream.core.heads.targets import Label, refuse_one_class
from eigenstream.launch import fitting, job_names
from eigenstream.launch.class_weights import check_at_site, class_weight_from
from eigenstream.launch.options import HeadFlags, LabelFlags, Launch, ModelFlags
from eigenstream.launch.plans import Plan
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.streams import stream_name
from eigenstream.launch.target_files import LabelledRows
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.store.atomic import check_not_among
from eigenstream.store.corpus_labels import survey
from eigenstream.store.documents import Labelling, class_names, documents
from eigenstream.store.results import ROWS_STREAM, Result, load
from eigenstream.store.summaries import completed
from eigenstream.store.targets.survey import Reading
from eigenstream.store.vocabulary import one_numbering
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
        raise InputError("give row files and their targets, or --model with --text and --layers")
    basis = _basis(head.basis, out)
    subspace = None if basis is None else basis.subspace(stream_name(basis, head.stream))
    rows = LabelledRows(patterns, reading, flags, basis)
    dataset, data = rows.dataset, rows.fingerprint(passes)
    check_not_among(out, rows.paths)
    with data.unchanged():
        targets, note = rows.read(Reading(head.task, may_regress=head.loss != "cross-entropy"))
    if head.task == "multi-label" and _solved_alone(launch, out) and not targets.varied:
        raise InputError("every row has the same flags, so there is nothing to tell apart")
    settings = replace(
        _settings(head, targets.labels, targets.outputs, launch, out),
        width=len(subspace.components) if subspace else dataset.width,
        source=subspace.fingerprint if subspace else "",
    )
    name = job_names.of_head(settings)
    if settings.class_weight == "balanced" and launch.alone:
        nullable = dataset if reading.skip_missing else None
        totals = targets.class_totals(nullable, by_weight=settings.balances_weight)
        settings = balanced(settings, targets.labels, totals)
    fit = HeadTask(dataset, targets, settings, subspace, passes, reading.skip_missing)
    plan = fitting.plan_over_rows(fit, name, data, out)
    if basis is not None:
        plan = replace(plan, columns=plan.columns or basis.columns)
    if settings.loss == "cross-entropy" and passes and passes < PASSES_TO_VALIDATE:
        whose = f"under {PASSES_TO_VALIDATE} passes, the accuracy is the squared-loss head's"
        note = "; ".join(filter(None, (note, whose)))
    bases = {ROWS_STREAM: subspace} if subspace else {}
    names, named = (targets.names, ()) if settings.multilabel else ((), targets.names)
    finish = partial(completed, bases=bases, names=names)
    return replace(plan, rows=targets.counted, note=note, names=names, targets=named, finish=finish)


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
    basis = _basis(head.basis, out)
    subspaces = {} if basis is None else {name: basis.subspace(name) for name in basis}
    named = one_numbering({path: class_names(path, flags.label_field) for path in paths})
    corpus = (each for path in paths for each in documents(path, text.field, None, labelling))
    labels = survey(corpus, head.task)
    if labels.by_word and flags.pool:
        raise InputError("--pool is for a label a document, and these records have one a word")
    if labels.names and launch.expect > 1:
        raise InputError("sites may not all see the same names, so give multi-label flags instead")
    pool = None if labels.by_word else flags.pool or "mean"
    settings = _settings(head, labels.classes, labels.outputs, launch, out)
    every_label = launch.alone and not (text.max_tokens or text.skip_first or text.skip_tokens)
    if every_label:
        settings = balanced(settings, labels.classes, labels.counts)
    task = ProbeTask(model, paths, layers, text, labels, settings, pool, subspaces or None)
    name = job_names.of_probes(settings, layers, pool, subspaces.values())
    plan = fitting.plan_over_corpus(task, name, None, out)
    note = f"labels from field {flags.label_field!r}"
    finish = partial(completed, bases=subspaces, names=labels.names)
    return replace(plan, note=note, names=labels.names, targets=named, finish=finish)


def _basis(path: Path | None, out: Path) -> Result | None:
    if path is None:
        return None
    check_not_among(out, [path])
    return load(path)


def _solved_alone(launch: Launch, out: Path) -> bool:
    """Whether a head must come of these rows only. With no --out, only their summary is written."""
    return launch.expect == 1 and out != launch.summary


def _settings(
    head: HeadFlags, classes: Sequence[Label], outputs: int, launch: Launch, out: Path
) -> HeadSettings:
    """All but the features' width and source."""
    if outputs and head.class_weight:
        raise InputError("--class-weight needs one class label a row; see --task")
    class_weight = class_weight_from(head.class_weight or (), classes)
    if _solved_alone(launch, out):
        refuse_one_class(classes)
    if classes:
        check_at_site(class_weight, classes, alone=launch.alone)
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
