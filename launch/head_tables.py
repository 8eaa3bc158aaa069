"""What `show` prints of heads."""

from collections.abc import Iterable, Mapping

from rich.console import Console

from eigenstream.core.heads.result import Head
from eigenstream.launch import head_words as words
from eigenstream.launch.tables import line, table

_LISTED = 10  # labels or ridges


def show_heads(console: Console, heads: Mapping[str, Head]) -> None:
    if len(heads) == 1:
        ((name, head),) = heads.items()
        console.print(table(["head", name], _facts(head)))
    else:
        _show_layers(console, heads)
    if warning := words.shortfall(heads):
        console.print(line(f"Warning: {warning}.", "yellow"))


def _facts(head: Head) -> list[tuple[str, object]]:
    through = f", through rank {head.weight.shape[1]}" if head.subspace else ""
    facts: list[tuple[str, object]] = [
        ("rows", f"{head.count:,}"),
        ("width", f"{head.width}{through}"),
        ("task", head.task),
    ]
    if head.labels:
        labels = f"{len(head.labels)}: {_some(map(str, head.labels))}"
        facts.append(("labels" if head.multilabel else "classes", labels))
    else:
        facts.append(("outputs", len(head.weight)))
    facts.append((words.measure(head), words.score(head)))
    if head.labels:
        facts.append(("majority share", words.share(head.majority_share)))
    ridges = head.ridge if isinstance(head.ridge, tuple) else (head.ridge,)
    return [
        *facts,
        ("excited rank", head.excited_rank),
        ("smallest singular value", f"{head.smallest_singular_value:.4g}"),
        ("ridge of each target" if ridges[1:] else "ridge", _some(f"{r:.4g}" for r in ridges)),
        ("standardised", "yes" if head.standardised else "no"),
        ("loss", f"{head.loss:.4g}"),
    ]


def _show_layers(console: Console, heads: Mapping[str, Head]) -> None:
    first, best, alike = next(iter(heads.values())), words.best(heads), words.alike(heads)
    each = heads.values()
    columns: dict[str, Iterable[object]] = {
        "layer": heads,
        "rows": (f"{head.count:,}" for head in each),
        "width": (head.weight.shape[1] for head in each),
    }
    if alike:
        console.print(line(f"{len(heads)} heads: {words.task(first)}; {words.measure(first)}"))
    else:
        columns["task"] = map(words.task, each)
    columns["score"] = map(words.score, each)
    if any(head.labels for head in each):
        columns["majority"] = (words.share(head.majority_share) for head in each)
    columns[""] = ("best" if name == best else "" for name in heads)
    console.print(table(list(columns), zip(*columns.values(), strict=True)))


def _some(items: Iterable[str]) -> str:
    every = list(items)
    return ", ".join(every[:_LISTED]) + (", …" if len(every) > _LISTED else "")
