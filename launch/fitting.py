"""From the flags of `fit` to a plan, in steps that `fit-head` shares."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.settings import UNCAPPED, SubspaceOptions
from eigenstream.launch import job_names
from eigenstream.launch.cluster import fastest_workers
from eigenstream.launch.console import counted
from eigenstream.launch.options import ModelFlags
from eigenstream.launch.plans import Plan
from eigenstream.launch.row_flags import RowFlags
from eigenstream.store.atomic import check_not_among
from eigenstream.store.corpus import find_corpus
from eigenstream.store.dataset import Dataset
from eigenstream.store.formats import describe, dimensions, is_own, vector_name
from eigenstream.store.identity import Fingerprint, fingerprint
from eigenstream.store.locations import stamp
from eigenstream.store.model_files import check_spares_model
from eigenstream.store.provenance import file_marks
from eigenstream.worker.capture.layers import Layer
from eigenstream.worker.tasks.batches import USUAL_LENGTH, TextOptions
from eigenstream.worker.tasks.head import HeadTask
from eigenstream.worker.tasks.model import ModelTask
from eigenstream.worker.tasks.probes import ProbeTask
from eigenstream.worker.tasks.sentence_models import with_model_defaults
from eigenstream.worker.tasks.shards import FORMER_CAP
from eigenstream.worker.tasks.subspace import SubspaceTask


@dataclass(frozen=True)
class SplitOptions:
    """How `--model` cuts each layer into streams."""

    parts: str | None = None
    head_width: int | None = None
    experts: bool = False

    def layer(self, pattern: str, side: str) -> Layer:
        parts = None if self.parts is None else _parts(self.parts)
        return Layer(pattern, side, parts=parts, head_width=self.head_width, experts=self.experts)


def _parts(flag: str) -> list[str | None] | dict[str, tuple[int, int]]:
    items = [item.strip() for item in flag.split(",")]
    names = [item.partition("=")[0] for item in items if item != "_"]
    if names and len(set(names)) == len(names):
        if all(re.fullmatch(r"\w+", item) for item in items):
            return [None if item == "_" else item for item in items]
        ranges = [re.fullmatch(r"(\w+)=(\d{1,9}):(\d{1,9})", item) for item in items]
        if all(ranges):
            return {found[1]: (int(found[2]), int(found[3])) for found in ranges if found}
    raise InputError(f"--parts takes distinct names, as in _,k,v or k=0:64,v=64:96, not {flag!r}")


def rank_and_share(rank: float, max_rank: int | None) -> tuple[int, float | None]:
    if not 0 < rank < math.inf or (rank > 1 and rank % 1):
        raise InputError(f"--rank takes a whole number or a share below 1, not {rank:g}")
    return (max_rank or UNCAPPED, rank) if rank < 1 else (int(rank), None)


def plan_rows(
    patterns: Sequence[str] | None, reading: RowFlags, options: SubspaceOptions, out: Path
) -> Plan:
    if not patterns:
        raise InputError("give row files, or --model with --text and --layers")
    dataset = Dataset.open(patterns, reading.selection())
    check_not_among(out, dataset.paths)
    named = partial(job_names.of_subspace, width=dataset.width, dtype=dataset.dtype)
    data = fingerprint(dataset.paths, reading.column, *reading.details)
    plan = plan_over_rows(SubspaceTask(dataset, options), named(options), data, out)
    # Each worker's rows would fade towards the end of its own part, and not of the input.
    return _with_share(replace(plan, workers=1) if options.half_life else plan, options, named)


def _with_share(
    plan: Plan, options: SubspaceOptions, named: Callable[[SubspaceOptions], str]
) -> Plan:
    if not options.share or options.rank < UNCAPPED:
        return plan
    capped = named(replace(options, rank=FORMER_CAP))
    return replace(plan, share=options.share, capped_settings=capped)


def text_options(flags: ModelFlags, target_field: str | None = None) -> TextOptions:
    text = TextOptions(
        dtype=flags.dtype,
        seq_len=flags.seq_len,
        max_tokens=flags.max_tokens,
        skip_first=flags.skip_first,
        field=flags.field,
        skip_tokens=tuple(flags.skip_token or ()),
        target_field=target_field,
        prompt=flags.prompt,
    )
    return with_model_defaults(text, flags.model, flags.prompt_name) if flags.model else text


def plan_model(
    rows: Sequence[str] | None,
    model: str | None,
    patterns: Sequence[str] | None,
    layers: Sequence[str] | None,
    side: str,
    text: TextOptions,
    options: SubspaceOptions,
    out: Path,
    split: SplitOptions | None = None,
) -> Plan:
    if options.rule == "plain":
        raise InputError("the plain rule is for row files")
    model, paths = model_and_corpus(rows, model, patterns, layers, out)
    watched = [(split or SplitOptions()).layer(pattern, side) for pattern in layers or ()]
    task = ModelTask(model, paths, watched, text, options)
    named = partial(job_names.of_layers, layers=watched)
    return _with_share(plan_over_corpus(task, named(options), text.max_tokens, out), options, named)


def model_and_corpus(
    rows: Sequence[str] | None,
    model: str | None,
    patterns: Sequence[str] | None,
    layers: Sequence[str] | None,
    out: Path,
) -> tuple[str, list[Path]]:
    if rows or not (model and patterns and layers):
        raise InputError("--model, --text and --layers go together, and without row files")
    paths = find_corpus(patterns)
    check_not_among(out, paths)
    check_spares_model(out, model)
    return model, paths


def plan_over_corpus(
    task: ModelTask | ProbeTask, settings: str, rows: int | None, out: Path
) -> Plan:
    folder = Path(task.name, task.text_options.subfolder)
    weights = sorted(p for p in folder.glob("*") if p.suffix in (".safetensors", ".bin"))
    weights = [path for path in weights if not is_own(path)]
    return Plan(
        task=task,
        out=out,
        settings=settings,
        data=fingerprint([*task.paths, *weights], task.name, job_names.of_text(task.text_options)),
        shape=f"{sum(stamp(path).size for path in task.paths):,} bytes of text",
        rows=rows,
        workers=max(torch.cuda.device_count(), 1),
        read=counted(len(task.paths), "file"),
        marks=partial(file_marks, task.paths, [[task.text_options.field]] * len(task.paths)),
        source=partial(_source, task.name, weights, task.text_options),
    )


def _source(model: str, weights: Sequence[Path], text: TextOptions) -> dict[str, str]:
    """Summaries store this, so its keys cannot change without a new format."""
    known_by = repr(file_marks(weights, [()] * len(weights))) if weights else model
    return {
        "the model": known_by,
        "--prompt": text.prompt or "",
        "--seq-len": str(text.seq_len or USUAL_LENGTH),
        "--label-field": text.labelling.label_field if text.labelling else "",
    }


def plan_over_rows(
    task: SubspaceTask | HeadTask, settings: str, data: Fingerprint, out: Path
) -> Plan:
    dataset = task.dataset
    nbytes = dataset.count * dataset.width * dataset.dtype.itemsize
    shape = f"{dataset.count:,} rows of width {dataset.width}"
    workers = fastest_workers(nbytes, seekable=dataset.seekable)
    marks = partial(file_marks, dataset.paths, [file.part for file in dataset.files])
    read, columns = describe(dataset.files), dimensions(dataset.files)
    plan = Plan(task, out, settings, data, shape, dataset.count, workers, read, marks)
    return replace(plan, columns=columns, vectors=vector_name(dataset.files))
