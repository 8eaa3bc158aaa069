"""Words for the line that ends a fit or a merge."""

from pathlib import Path

from eigenstream.launch import head_words
from eigenstream.launch.console import say
from eigenstream.launch.streams import heads_of
from eigenstream.store.results import Result


def warn(result: Result) -> None:
    for warning in filter(None, (result.notice, head_words.shortfall(heads_of(result)))):
        say(f"warning: {warning}")


def quality(result: Result) -> str:
    if heads := heads_of(result):
        return head_words.outcome(heads)
    subspaces = [result.subspace(name) for name in result]
    kept = sorted(float(subspace.explained_variance_ratio.sum()) for subspace in subspaces)
    least = f"{'at least ' if subspaces[0].lower_bounds else ''}{kept[0]:.2%}"
    if len(kept) > 1:
        return f"{len(kept)} layers keep {least} to {kept[-1]:.2%} of their variance"
    return f"rank {len(subspaces[0].components)} keeps {least} of the variance"


def written(*paths: Path | None) -> str:
    return "wrote " + " and ".join(dict.fromkeys(str(path) for path in paths if path))
