"""The `merge` command, a fit's `--summary`, and `show` for a summary."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from eigenstream.core.errors import DamagedError, InputError
from eigenstream.core.merging import Part
from eigenstream.core.subspace.result import Subspace
from eigenstream.launch import outcomes
from eigenstream.launch.console import counted, say
from eigenstream.launch.plans import Plan
from eigenstream.store.atomic import check_not_among, check_writable
from eigenstream.store.files import expand
from eigenstream.store.formats import is_own
from eigenstream.store.locations import fresh_stamps
from eigenstream.store.provenance import Provenance
from eigenstream.store.results import ROWS_STREAM, Result
from eigenstream.store.summaries import FitSummary, is_summary, load_summary
from eigenstream.store.tree import Entry
from eigenstream.worker.tasks.head import HeadTask
from eigenstream.worker.tasks.probes import ProbeTask

_ESTIMATES = "the variances are estimates, from sketches"


def merge_files(
    patterns: Sequence[str],
    out: Path | None,
    summary: Path | None,
    rank: tuple[int, float | None] | None,
    ridge: float | None,
) -> None:
    """`rank` is the most components, and any share of the variance that they are to hold."""
    paths = [source.path for source in expand(patterns, _summaries_among, "summary")]
    if out:
        check_writable(out)
        check_not_among(out, paths)
    total = _total(paths, rank is not None, ridge is not None)
    total = total.with_parts(lambda part: _with_ridge(part, ridge))
    if summary:
        check_destination(summary, (), total.provenance.marks)
    said = [f"merged {len(paths):,} {'summary' if len(paths) == 1 else 'summaries'}"]
    said.append(counted(total.count, "row"))
    if out:  # first, so that after a failure the same command can be run again
        result = total.with_parts(lambda part: _with_rank(part, rank)).result()
        _check_share(result, rank and rank[1])
        result.save(out)
        outcomes.warn(result)
        said += [outcomes.quality(result), *[_ESTIMATES] * total.estimated]
    if summary:
        total.save(summary)
    say("; ".join([*said, outcomes.written(out, summary)]))


def check_destination(path: Path, inputs: Sequence[Path], marks: Collection[int]) -> None:
    """Refuse a place for a summary, if writing there would lose something."""
    check_writable(path)
    check_not_among(path, inputs)
    if fresh_stamps([path])[0] and is_summary(path):
        try:
            held = load_summary(path)
        except DamagedError:
            return
        if held.fits > 1 and set(marks).isdisjoint(held.provenance.marks):
            raise InputError(
                f"{path} is a total of {held.fits} other fits, which would be lost; "
                "to add to it, give it to merge as an input too, or else remove it"
            )


def of_plan(data: bytes, plan: Plan) -> FitSummary:
    """A server's summary, with what only the command knows."""
    summary, task = FitSummary.from_bytes(data), plan.task
    bases: Mapping[str, Subspace] = {}
    if isinstance(task, HeadTask) and task.subspace:
        bases = {ROWS_STREAM: task.subspace}
    elif isinstance(task, ProbeTask) and task.subspaces:
        bases = {name: task.subspaces[name] for name in summary.parts}
    return replace(summary, bases=bases, names=plan.names, model=plan.model())


def show_summary(path: Path) -> None:
    from rich.console import Console

    from eigenstream.launch.tables import line, table

    def facts(name: str, part: Part) -> list[object]:
        settings = part.settings
        if not part.is_head:
            wanted = f"{settings.share:.0%} of the variance" if settings.share else ""
            kind = "exact" if settings.exact and not part.estimated else "sketch"
            holds = f"{wanted or f'rank {settings.rank}'}, {kind}"
            holds += "" if settings.center else ", not centred"
        elif settings.outputs:
            holds = counted(settings.outputs, "label" if settings.multilabel else "target")
        else:
            holds = f"{(classes := len(part.statistics.labels)):,} class{'es' * (classes != 1)}"
        return [name, f"{part.summary.count:,}", settings.width, holds]

    summary, console = load_summary(path), Console()
    made = f"{counted(summary.fits, 'fit')} of {counted(len(summary.provenance.marks), 'file')}"
    console.print(line(f"A summary of {made}. eigenstream merge makes a result of it."))
    rows = (facts(*item) for item in summary.parts.items())
    console.print(table(["stream", "rows", "width", "for"], rows))


def _summaries_among(entries: list[Entry]) -> list[Entry]:
    """A file that is named like the others, and is no result, is a damaged summary."""
    whole = {entry for entry in entries if entry.kind == "file" and is_summary(entry.path)}
    suffixes = {entry.path.suffix for entry in whole}

    def damaged(entry: Entry) -> bool:
        return entry.path.suffix in suffixes and not (entry.kind == "file" and is_own(entry.path))

    return [entry for entry in entries if entry.named or entry in whole or damaged(entry)]


def _total(paths: Sequence[Path], any_rank: bool, any_ridge: bool) -> FitSummary:
    """One file at a time, so that the memory does not grow with their number."""
    total = load_summary(paths[0])
    seen: dict[Path, Provenance] = {paths[0]: total.provenance}
    for path in paths[1:]:
        summary = load_summary(path)
        if words := total.difference(summary) or _other_choice(total, summary, any_rank, any_ridge):
            raise InputError(f"{paths[0]} and {path} differ in {words}")
        if total.provenance.overlaps(summary.provenance):
            twin = next(p for p, earlier in seen.items() if earlier.overlaps(summary.provenance))
            raise InputError(
                f"{twin} and {path} hold some of the same rows, which would count twice"
            )
        total, seen[path] = total.joined(summary), summary.provenance
    return total


def _other_choice(first: FitSummary, second: FitSummary, any_rank: bool, any_ridge: bool) -> str:
    """Words for a difference that a flag can settle."""
    for name, part in first.parts.items():
        own, theirs = part.settings, second.parts[name].settings
        if part.is_head and own.ridge != theirs.ridge and not any_ridge:
            ridges = ["auto" if each.ridge is None else f"{each.ridge:g}" for each in (own, theirs)]
            return f"ridge: {' and '.join(ridges)}; choose one with --ridge"
        if not (part.is_head or any_rank):
            ranks = [each.share or each.rank for each in (own, theirs)]
            if ranks[0] != ranks[1]:
                return f"rank: {ranks[0]} and {ranks[1]}; choose one with --rank"
    return ""


def _with_rank(part: Part, wanted: tuple[int, float | None] | None) -> Part:
    if wanted is None:
        return part
    if part.is_head:
        raise InputError("--rank is for subspaces, and these are summaries of heads")
    (rank, share), most = wanted, part.settings.rank
    if rank > most and not share:
        raise InputError(f"--rank {rank} is above the {most} that the summaries were fitted for")
    return replace(part, settings=replace(part.settings, rank=min(rank, most), share=share))


def _check_share(result: Result, share: float | None) -> None:
    for found in map(result.subspace, result if share else ()):
        if share and found.falls_short(share):
            held = f"{float(found.explained_variance_ratio.sum()):.2%} of the variance"
            raise InputError(
                f"the summaries' {len(found.components)} components hold only {held}, "
                f"not {100 * share:g}%"
            )


def _with_ridge(part: Part, ridge: float | None) -> Part:
    if ridge is None:
        return part
    if not part.is_head:
        raise InputError("--ridge is for heads, and these are summaries of subspaces")
    return replace(part, settings=replace(part.settings, ridge=ridge))
