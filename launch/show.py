"""The `show` command."""

from collections.abc import Mapping
from pathlib import Path

import torch
from rich.console import Console

from eigenstream.core.merging import Part
from eigenstream.core.subspace.result import Subspace
from eigenstream.launch import head_words, plots
from eigenstream.launch.console import counted
from eigenstream.launch.head_tables import show_heads
from eigenstream.launch.streams import heads_of, stream_name
from eigenstream.launch.summaries import rank_words
from eigenstream.launch.tables import line, table
from eigenstream.store.results import load
from eigenstream.store.summaries import is_summary, load_summary

_DOMINANT = 0.8  # a share in one direction that outlier rows explain more often than the data do


def show_result(path: Path, stream: str | None, plot: Path | None) -> None:
    if is_summary(path):
        _show_summary(path)
        return
    result, console = load(path), Console()
    names = [stream_name(result, stream)] if stream else list(result)
    subspaces = {name: found for name in names if isinstance(found := result[name], Subspace)}
    heads = {name: head for name, head in heads_of(result).items() if name in names}
    if result.lacking:
        warning = f"A partial result: it lacks {result.lacking}."
        console.print(line(warning, "red"))
    if result.notice:
        console.print(line(f"Warning: {result.notice}.", "yellow"))
    if subspaces:
        _show_subspaces(console, subspaces)
    if heads:
        show_heads(console, heads)
    if plot is None:
        return
    if subspaces:
        shares = {name: subspace.explained_variance_ratio for name, subspace in subspaces.items()}
        plots.spectra(shares, "share of the variance", plot)
    elif len(heads) > 1 and head_words.best(heads) is not None:
        plots.scores_by_depth(heads, plot)
    else:
        values = {name: torch.linalg.svdvals(head.weight) for name, head in heads.items()}
        plots.spectra(values, "singular value of the weights", plot)


def _show_summary(path: Path) -> None:
    def facts(name: str, part: Part) -> list[object]:
        settings = part.settings
        if not part.is_head:
            kind = "exact" if settings.exact and not part.estimated else "sketch"
            holds = (
                f"rank {rank_words(settings)}, {kind}{'' if settings.center else ', not centred'}"
            )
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


def _show_subspaces(console: Console, subspaces: Mapping[str, Subspace]) -> None:
    def facts(name: str, subspace: Subspace) -> list[object]:
        shares, size = subspace.explained_variance_ratio, len(subspace.components)
        rank = size if subspace.rank == size else f"{subspace.rank} of {size}"
        kept, first = f"{shares.sum():.2%}", f"{shares[0]:.2%}"
        return [name, f"{subspace.count:,}", subspace.width, rank, kept, first]

    headings = ["stream", "rows", "width", "rank", "variance kept", "in the first"]
    console.print(table(headings, (facts(*item) for item in subspaces.items())))
    if len(subspaces) == 1:
        (only,) = subspaces.values()
        shares, size = only.explained_variance_ratio, len(only.components)
        places = [i for i in range(size) if i < 8 or i == size - 1 or not i & (i + 1)]
        variances, so_far = only.explained_variance, shares.cumsum(0)
        rows = (
            [i + 1, f"{variances[i]:.5g}", f"{shares[i]:.2%}", f"{so_far[i]:.2%}"] for i in places
        )
        console.print()
        console.print(table(["component", "variance", "share", "so far"], rows))
    if any(subspace.lower_bounds for subspace in subspaces.values()):
        console.print(
            line("The variances come from an older release's sketch, and are lower bounds.")
        )
    if any(s.rank > 1 and s.explained_variance_ratio[0] > _DOMINANT for s in subspaces.values()):
        console.print(line("One direction dominates: look for outlier rows, such as first tokens."))
