"""What `--class-weight` says."""

import re
from collections.abc import Sequence

from eigenstream.core.errors import InputError
from eigenstream.core.heads.class_weights import check_classes, check_kind, unknown_labels
from eigenstream.core.heads.settings import ClassWeight, Label, class_weight_of
from eigenstream.launch.console import say
from eigenstream.store.labels import number_in
from eigenstream.store.vocabulary import Vocabulary, among


def class_weight_from(flags: Sequence[str], labels: Sequence[Label]) -> ClassWeight:
    """Each flag is LABEL=WEIGHT, cut at its last `=`, so that a label may hold any character."""
    if "balanced" in flags:
        if len(flags) > 1:
            raise InputError("--class-weight takes 'balanced' or weights by label, not both")
        return class_weight_of("balanced")
    known, weights = Vocabulary("the labels", labels), dict[Label, float]()
    for flag in flags:
        text, equals, number = flag.rpartition("=")
        if not equals or (weight := number_in(number)) is None:
            raise InputError(f"--class-weight takes 'balanced' or LABEL=WEIGHT, not {flag!r}")
        if (label := among(known, Vocabulary(flag, [text]))[0]) in weights:
            raise InputError(f"--class-weight names {label!r} twice")
        if re.search(r"=[0-9.]+[,; ]", text) and label not in labels:
            raise InputError(f"no class is called {text!r}; give the flag once for each class")
        weights[label] = float(weight)
    return class_weight_of(weights)


def check_at_site(given: ClassWeight, labels: Sequence[Label], *, alone: bool) -> None:
    """Unless this site is `alone` in its job, a label that it lacks may be another site's."""
    if alone:
        check_classes(given, labels)
        return
    check_kind(given, labels)
    if unknown := unknown_labels(given, labels):
        say(f"warning: --class-weight names {unknown[0]!r}, which no row has at this site")
