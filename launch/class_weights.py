"""What `--class-weight` says."""

from collections.abc import Sequence

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.heads.settings import ClassWeight, Label, class_weight_of
from eigenstream.launch.console import say
from eigenstream.store.labels import Spellings, number_in


def class_weight_from(flags: Sequence[str], labels: Sequence[Label], *, alone: bool) -> ClassWeight:
    """Each flag is LABEL=WEIGHT, cut at its last `=`, so that a label may hold any character.

    Unless this site is `alone` in its job, a label that it lacks may be another site's.
    """
    if "balanced" in flags:
        if len(flags) > 1:
            raise InputError("--class-weight takes 'balanced' or weights by label, not both")
        return class_weight_of("balanced")
    spellings, weights = Spellings(labels), dict[Label, float]()
    for flag in flags:
        text, equals, number = flag.rpartition("=")
        if not equals or (weight := number_in(number)) is None:
            raise InputError(f"--class-weight takes 'balanced' or LABEL=WEIGHT, not {flag!r}")
        if (label := spellings.label_of(text)) in weights:
            raise InputError(f"--class-weight names {label!r} twice")
        if label not in labels:
            lacking = f"--class-weight names {label!r}, but the classes are {_listed(labels)}"
            lacking += "; give the flag once for each class" if "=" in text else ""
            if alone or type(label) is not type(labels[0]):
                raise InputError(lacking)
            say(f"warning: at this site, {lacking}")
        weights[label] = float(weight)
    return class_weight_of(weights)


def _listed(labels: Sequence[Label]) -> str:
    return listed([str(label) for label in labels], 10)
