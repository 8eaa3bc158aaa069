"""The figures of `show --plot`. Names in them are only ever text."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.heads.result import Head
from eigenstream.launch import head_words
from eigenstream.launch.console import printable
from eigenstream.store.atomic import check_writable, replacing

_NAMES = 32  # the most that fit along an axis


def spectra(named: Mapping[str, Tensor], label: str, path: Path) -> None:
    with _drawing(path) as axes:
        lines = [axes.plot(range(1, len(each) + 1), each, ".-")[0] for each in named.values()]
        scale = "log" if any(values.any() for values in named.values()) else "linear"
        axes.set(xlabel="component", ylabel=label, yscale=scale)
        if 1 < len(named) <= 16:
            names = [printable(name) for name in named]
            for text in axes.legend(lines, names, fontsize="small").get_texts():
                text.set_parse_math(False)


def scores_by_depth(heads: Mapping[str, Head], path: Path) -> None:
    """Of heads that have one task, in the model's order."""
    first, depths = next(iter(heads.values())), range(len(heads))
    scores = [_or_gap(head.validation_score) for head in heads.values()]
    majority = [_or_gap(head.majority_share) for head in heads.values()]
    with _drawing(path) as axes:
        axes.plot(depths, scores, ".-", label="head")
        if not all(map(math.isnan, majority)):
            axes.plot(depths, majority, "--", color="grey", label="majority share")
            axes.legend(fontsize="small")
        step = math.ceil(len(heads) / _NAMES)
        names = [printable(name) for name in heads][::step]
        axes.set_xticks(depths[::step], names, rotation=45, ha="right", parse_math=False)
        axes.set(xlabel="layer", ylabel=head_words.measure(first), title=head_words.task(first))


def _or_gap(value: float | None) -> float:
    return math.nan if value is None else value


@contextmanager
def _drawing(path: Path) -> Iterator[Any]:
    """Axes, which are then saved in the type of image that the path ends in."""
    from matplotlib.figure import Figure

    check_writable(path)
    figure = Figure(figsize=(7, 4), layout="constrained")
    if (form := path.suffix[1:].lower()) not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{path} must end in an image type, such as .png, .svg or .pdf")
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    yield axes
    with replacing(path) as file:
        figure.savefig(file, format=form, dpi=150)
