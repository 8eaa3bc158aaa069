"""The `merge` command, and a fit's `--summary`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.core.merging import Part
from eigenstream.core.subspace.result import Subspace
from eigenstream.core.subspace.settings import SubspaceSettings
from eigenstream.launch import outcomes
from eigenstream.launch.console import counted, say
from eigenstream.launch.destinations import check_result_place, check_summary_place
from eigenstream.launch.plans import Plan
from eigenstream.store.atomic import Revision, check_not_among
from eigenstream.store.files import expand
from eigenstream.store.provenance import Ledger
from eigenstream.store.results import ROWS_STREAM
from eigenstream.store.summaries import FitSummary, is_summary, load_summary, with_labels_alike
from eigenstream.store.tree import Entry
from eigenstream.worker.tasks.head import HeadTask
from eigenstream.worker.tasks.probes import ProbeTask

_ESTIMATES = "the variances are estimates, from sketches"


@dataclass(frozen=True)
class Choices:
    """What `merge`'s flags settle."""

    rank: tuple[int, float | None] | None  # the most components, and any share for them to hold
    ridge: float | None
    force: bool


def merge_files(
    patterns: Sequence[str], out: Path | None, summary: Path | None, choices: Choices
) -> None:
    before = Revision.of(summary) if summary else None
    among = partial(_summaries_among, out=out)
    paths = [source.path for source in expand(patterns, among, "summary")]
    if out:
        check_not_among(out, paths)
        check_result_place(out)
    total = _total(paths, choices).with_parts(lambda part: _with_ridge(part, choices.ridge))
    chosen = total.with_parts(lambda part: _with_rank(part, choices.rank))
    if summary:
        check_summary_place(summary, total.provenance.marks)
    said = [f"merged {len(paths):,} {'summary' if len(paths) == 1 else 'summaries'}"]
    said.append(counted(total.count, "row"))
    if out:  # first, so that after a failure the same command can be run again
        result = chosen.result()
        if share := choices.rank and choices.rank[1]:
            for name in result:
                result.subspace(name).require(share, "the summaries were fitted for no more")
        result.save(out)
        outcomes.warn(result)
        said += [outcomes.quality(result), *[_ESTIMATES] * total.estimated]
    if summary:
        total.save(summary, before)
    say("; ".join([*said, outcomes.written(out, summary)]))


def of_plan(data: bytes, plan: Plan) -> FitSummary:
    """A server's summary, with what only the command knows."""
    summary, task = FitSummary.from_bytes(data), plan.task
    bases: Mapping[str, Subspace] = {}
    if isinstance(task, HeadTask) and task.subspace:
        bases = {ROWS_STREAM: task.subspace}
    elif isinstance(task, ProbeTask) and task.subspaces:
        bases = {name: task.subspaces[name] for name in summary.parts}
    named: dict[str, Any] = {"names": plan.names, "columns": plan.columns, "targets": plan.targets}
    return replace(summary, bases=bases, source=plan.source(), vectors=plan.vectors, **named)


def _summaries_among(entries: list[Entry], out: Path | None) -> list[Entry]:
    """A file that is named like the summaries is meant as one, and is refused if it is not."""
    whole = {entry for entry in entries if entry.kind == "file" and is_summary(entry.path)}
    suffixes = {entry.path.suffix for entry in whole}

    def meant(entry: Entry) -> bool:
        return entry.named or (entry.path.suffix in suffixes and entry.path != out)

    return [entry for entry in entries if entry in whole or meant(entry)]


def _total(paths: Sequence[Path], choices: Choices) -> FitSummary:
    """One file at a time, so that the memory does not grow with their number."""
    total, ledger = load_summary(paths[0]), Ledger(choices.force, "--force")
    ledger.add(paths[0], total.provenance)
    for path in paths[1:]:
        summary = load_summary(path).like(total)
        total, summary = with_labels_alike([(paths[0], total), (path, summary)])
        if words := total.difference(summary) or _unsettled(total, summary, choices):
            raise InputError(f"{paths[0]} and {path} differ in {words}")
        ledger.add(path, summary.provenance)
        if total.vectors and summary.vectors not in ("", total.vectors):
            say(
                f"warning: {path} is of the vectors {summary.vectors!r}, and those before it of "
                f"{total.vectors!r}; they are merged as one kind"
            )
        total = total.joined(summary)
    return total


def _unsettled(first: FitSummary, second: FitSummary, choices: Choices) -> str:
    """Words for a difference that a flag can settle."""
    if not choices.force and (words := first.doubt(second)):
        return f"{words}; if that is meant, pass --force"
    for name, part in first.parts.items():
        own, theirs = part.settings, second.parts[name].settings
        if part.is_head:
            if own.ridge != theirs.ridge and choices.ridge is None:
                ridges = ("auto" if s.ridge is None else f"{s.ridge:g}" for s in (own, theirs))
                return f"ridge: {' and '.join(ridges)}; choose one with --ridge"
        elif (own.share, own.rank) != (theirs.share, theirs.rank) and choices.rank is None:
            return f"rank: {rank_words(own)} and {rank_words(theirs)}; choose one with --rank"
    return ""


def rank_words(settings: SubspaceSettings) -> str:
    if not settings.share:
        return str(settings.rank)
    cap = f" (at most {settings.rank})" if settings.rank < settings.width else ""
    return f"{settings.share:g}{cap}"


def _with_rank(part: Part, wanted: tuple[int, float | None] | None) -> Part:
    if wanted is None:
        return part
    if part.is_head:
        raise InputError("--rank is for subspaces, and these are summaries of heads")
    (rank, share), settings = wanted, part.settings
    # Under "auto", a covariance's sums are only proved to resolve the rank that was asked for.
    most = settings.width if settings.method == "exact" else settings.rank
    if rank > most and not share:
        later = "; those of --method exact give any rank" * (most < settings.width)
        raise InputError(f"--rank {rank} is above the {most} that the summaries hold{later}")
    return replace(part, settings=replace(settings, rank=min(rank, most), share=share))


def _with_ridge(part: Part, ridge: float | None) -> Part:
    if ridge is None:
        return part
    if not part.is_head:
        raise InputError("--ridge is for heads, and these are summaries of subspaces")
    return replace(part, settings=replace(part.settings, ridge=ridge))
