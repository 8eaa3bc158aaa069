"""How the commands put a head's task, score and convergence into words."""

from collections.abc import Mapping

from eigenstream.core.heads.result import Head

UNKNOWN = "–"
_ROUGHLY = "or far more after few passes"  # L-BFGS has then seen little of the curvature
_OUTPUTS = {
    "classify": ("class", "classes"),
    "multi-label": ("label", "labels"),
    "regress": ("target", "targets"),
}


def task(head: Head) -> str:
    count = len(head.weight)
    return f"{head.task}, {count:,} {_OUTPUTS[head.task][count != 1]}"


def measure(head: Head) -> str:
    """What `validation_score` is."""
    return "held-out R²" if head.task == "regress" else "held-out accuracy"


def score(head: Head) -> str:
    return (figure if head.task == "regress" else share)(head.validation_score)


def share(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.2%}"


def figure(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.4f}"


def alike(heads: Mapping[str, Head]) -> bool:
    """Whether they have one task, so that their scores can be compared."""
    return len({(task(head), head.labels) for head in heads.values()}) == 1


def best(heads: Mapping[str, Head]) -> str | None:
    """The first of those that score highest, if any has a score and they are alike."""
    scores = {n: h.validation_score for n, h in heads.items() if h.validation_score is not None}
    return max(scores, key=scores.__getitem__) if scores and alike(heads) else None


def outcome(heads: Mapping[str, Head]) -> str:
    """For the line that ends a fit."""
    name = best(heads)
    head = heads[next(iter(heads)) if name is None else name]
    scored = f"no {measure(head)}" if name is None else f"{measure(head)} {score(head)}"
    if head.majority_share is not None:
        scored += f" (majority {share(head.majority_share)})"
    if len(heads) > 1:
        where = "" if name is None else f", best at {name}"
        return f"{task(head)}; {len(heads)} layers{where}: {scored}"
    excited = f"excited rank {head.excited_rank} of {head.weight.shape[1]}"
    return f"{task(head)}: {scored}; {excited}, loss {head.loss:.4g}"


def shortfall(heads: Mapping[str, Head]) -> str:
    """A warning for the head that is furthest from converging, unless all have."""
    gaps = {name: head.shortfall or 0.0 for name, head in heads.items() if not head.converged}
    if not gaps:
        return ""
    name = max(gaps, key=gaps.__getitem__)
    which = f"the fit of {name!r}" if len(heads) > 1 else "the fit"
    above = f"its penalised loss is about {float(f'{100 * gaps[name]:.2g}'):g}% above the least"
    remedy = "more passes or a larger ridge would help"
    return f"{which} did not converge: {above}, {_ROUGHLY}; {remedy}"
