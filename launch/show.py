"""The `show` command."""

from collections.abc import Mapping
from pathlib import Path

import torch
from rich.console import Console

from eigenstream.core.errors import InputError
from eigenstream.core.heads.result import Head
from eigenstream.core.subspace.result import Subspace
from eigenstream.launch.results import stream_name
from eigenstream.launch.tables import line, table
from eigenstream.store.atomic import check_writable, replacing
from eigenstream.store.results import load

_DOMINANT = 0.8  # a share in one direction that outlier rows explain more often than the data do


def show_result(path: Path, stream: str | None, plot: Path | None) -> None:
    result, console = load(path), Console()
    names = [stream_name(result, stream)] if stream else list(result)
    subspaces = {name: found for name in names if isinstance(found := result[name], Subspace)}
    heads = {name: found for name in names if isinstance(found := result[name], Head)}
    if result.lacking:
        warning = f"A partial result: the fit was still waiting for {result.lacking}."
        console.print(line(warning, "red"))
    if result.notice:
        console.print(line(f"Warning: {result.notice}.", "yellow"))
    if subspaces:
        _show_subspaces(console, subspaces)
    for name, head in heads.items():
        console.print(table(["head", name], _head_facts(head)))
    if plot is not None:
        spectra = {name: subspace.explained_variance_ratio for name, subspace in subspaces.items()}
        label = "share of the variance" if spectra else "singular value of the weights"
        spectra = spectra or {name: torch.linalg.svdvals(h.weight) for name, h in heads.items()}
        _plot(spectra, label, plot)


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


def _head_facts(head: Head) -> list[tuple[str, object]]:
    labels = ", ".join(map(str, head.labels[:10])) + (", …" if len(head.labels) > 10 else "")
    through = f", through rank {head.weight.shape[1]}" if head.subspace else ""
    classes = "classes", f"{len(head.labels)}: {labels}"
    return [
        ("rows", f"{head.count:,}"),
        ("width", f"{head.width}{through}"),
        classes if head.labels else ("outputs", len(head.weight)),
        ("excited rank", head.excited_rank),
        ("smallest singular value", f"{head.smallest_singular_value:.4g}"),
        ("ridge", f"{head.ridge:.4g}"),
        ("loss", f"{head.loss:.4g}"),
    ]


def _plot(spectra: Mapping[str, torch.Tensor], label: str, path: Path) -> None:
    from matplotlib.figure import Figure

    check_writable(path)
    figure = Figure(figsize=(7, 4), layout="constrained")
    if (form := path.suffix[1:].lower()) not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{path} must end in an image type, such as .png, .svg or .pdf")
    axes = figure.subplots()
    lines = [axes.plot(range(1, len(values) + 1), values, ".-")[0] for values in spectra.values()]
    scale = "log" if any(values.any() for values in spectra.values()) else "linear"
    axes.set(xlabel="component", ylabel=label, yscale=scale)
    axes.grid(alpha=0.3)
    if 1 < len(spectra) <= 16:
        for text in axes.legend(lines, list(spectra), fontsize="small").get_texts():
            text.set_parse_math(False)
    with replacing(path) as file:
        figure.savefig(file, format=form, dpi=150)
