"""What the distinct values in a file of labels mean: which classes, if they are classes at all."""

import re
from collections.abc import Mapping, Sequence

from eigenstream.core.errors import InputError
from eigenstream.core.heads.settings import MAX_OUTPUTS
from eigenstream.core.heads.targets import Label
from eigenstream.store.labels import TRUTHS, brief, lookalikes, number_in
from eigenstream.store.targets.columns import Series
from eigenstream.store.targets.values import NotClassesError, Spelling, hint_for

_PADDED = re.compile(r"[-+]?0[0-9]+")  # such as 007, which is a name
_POINTED = re.compile(r"(-?[0-9]+)\.0*")
_INDEXED = re.compile(r'"?[0-9]+"?[,;\t ].*')
_ENOUGH = 20  # rows, for a class a row to be no accident


def labels_of(spellings: Sequence[Spelling], series: Series) -> list[Label]:
    """Whole numbers in text are integers. Among words, 1 and 1.0 are still one label."""
    if not any(isinstance(value, str) for value in spellings):
        return [int(value) for value in spellings]
    if series.classes:
        raise InputError(
            f"the labels from {series.path} on are a ClassLabel's codes in some files, and text "
            "in others; save them all alike"
        )
    words = [value if isinstance(value, str) else str(int(value)) for value in spellings]
    words = words if series.typed else [word.strip() for word in words]
    if not all(isinstance(value, str) for value in spellings):  # some file has typed booleans
        words = [str(TRUTHS.get(word, word)) for word in words]
    wholes = [whole for word in words if (whole := _whole(word)) is not None]
    if len(wholes) == len(words) and not series.typed:
        return [*wholes]
    plain = ((_POINTED.fullmatch(word), word) for word in words)
    every = set(words)
    return [found[1] if found and found[1] in every else word for found, word in plain]


def check_inferred(
    rows: Mapping[Label, int], series: Series, *, floats: bool, may_regress: bool
) -> None:
    """No `--task` was given, so refuse what could be read two ways. `rows` counts each label's."""
    labels, path = list(rows), series.path
    words = [label for label in labels if isinstance(label, str)]
    own_class = sum(rows.values()) >= _ENOUGH and len(labels) > 0.9 * sum(rows.values())
    if floats and may_regress and not words:
        _check_whole_floats(sorted(map(int, labels)), series, many=own_class)
    if not series.typed and may_regress:
        others = [word for word in words if number_in(word) is None]
        if listed := next(filter(hint_for, others), None):
            raise InputError(f"{path} has {brief(listed)}{hint_for(listed)}")
        if 0 < len(others) < len(words):
            raise InputError(
                f"{path} mixes numbers with {brief(others[0])}; "
                "if all are labels, pass --task classify"
            )
    if alike := lookalikes(words):
        raise InputError(
            f"{path} has both {alike[0]!a:.40} and {alike[1]!a:.40}; "
            "spell them alike, or pass --task classify if they are two classes"
        )
    if own_class:
        raise InputError(
            f"{path} gives nearly every row a class of its own, such as {brief(labels[0])}; "
            "pass --task regress or classify, or --target-column with the column of the classes"
        )


def refuse_indexed(labels: Sequence[Label], rows: int, series: Series) -> None:
    """pandas writes each row's number before its label, unless it is told not to."""
    indexed = sum(isinstance(label, str) and bool(_INDEXED.fullmatch(label)) for label in labels)
    if not series.typed and indexed == rows > 2:
        raise InputError(
            f"{series.path} has a number before each label, as in {brief(labels[0])}; "
            "save it without that index, or name it .csv and pass --target-column"
        )


def _whole(word: str) -> int | None:
    number = None if _PADDED.fullmatch(word) else number_in(word)
    limit = 2**63 if word.lstrip("+-").isdigit() else 2**53
    return number if isinstance(number, int) and abs(number) < limit else None


def _check_whole_floats(values: Sequence[int], series: Series, *, many: bool) -> None:
    """Two values in text are classes, since `savetxt` writes any number as a float."""
    if len(values) <= 2 and not series.typed:
        return
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    like_classes = numbered or len(values) <= 2
    asking = f"{series.path} holds floats, yet all are whole; pass --task regress or classify"
    surely_not = many or len(values) > MAX_OUTPUTS or (series.typed and not like_classes)
    raise (NotClassesError if surely_not else InputError)(asking)
