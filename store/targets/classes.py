"""What the distinct values in a file of labels mean: which classes, if they are classes at all."""

import re
from collections.abc import Collection, Mapping, Sequence

from eigenstream.core.errors import InputError
from eigenstream.core.heads.settings import MAX_OUTPUTS
from eigenstream.core.heads.targets import Label
from eigenstream.store.labels import brief, number_in, whole_in
from eigenstream.store.targets.columns import Series
from eigenstream.store.targets.values import Codes, Form, NotClassesError, Spelling, hint_for
from eigenstream.store.vocabulary import Vocabulary, doubt_between, lookalikes, spelled_alike, twins

_INDEXED = re.compile(r'"?[0-9]+"?[,;\t ].*')
_COMPARED = 64
_ENOUGH = 20  # rows, for a class a row to be no accident


def labels_of(codes: Codes, used: Collection[int], series: Series) -> tuple[list[int], Vocabulary]:
    """The codes that are used, in some order, and the label of each."""
    order, given = list[int](), list[Vocabulary]()
    for form, every in codes.by_form().items():
        if own := [code for code in every if code in used]:
            labels = _read([codes.spellings[code] for code in own], form)
            given.append(Vocabulary(series.columns[codes.files[own[0]]].path, labels, form.classes))
            order += own
    alike = spelled_alike(given)
    labels = [label for each in alike for label in each.labels]
    return order, Vocabulary(series.path, labels, alike[0].names)


def _read(spellings: Sequence[Spelling], form: Form) -> list[Label]:
    """In a text file, whole numbers are integers unless there are words among them."""
    if not form.text:
        return [int(value) for value in spellings]
    words = [str(value) if form.typed else str(value).strip() for value in spellings]
    wholes = [whole for word in words if (whole := whole_in(word)) is not None]
    return [*wholes] if len(wholes) == len(words) and not form.typed else [*words]


def check_files_agree(codes: Codes, labels: Mapping[int, Label], series: Series) -> None:
    """Refuse files that would not be merged, as those of each form would be fitted apart.

    Each of the first few files that bring new labels is compared with those before it, too.
    """
    forms = [[code for code in own if code in labels] for own in codes.by_form().values()]
    files = sorted({codes.files[code] for code in labels})[:_COMPARED]
    firsts = [[code for code in labels if codes.files[code] == file] for file in files]
    for groups, whole in ((forms, True), (firsts, False)):
        seen = set[Label]()
        for group in filter(None, groups):
            own = {labels[code] for code in group}
            if words := (doubt_between if whole else twins)(seen, own):
                raise InputError(
                    f"{series.path} and {series.columns[codes.files[group[0]]].path} may spell "
                    f"one class two ways: {words}; spell them alike, or pass --task classify if "
                    "they are two classes"
                )
            seen |= own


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


def _check_whole_floats(values: Sequence[int], series: Series, *, many: bool) -> None:
    """Two values in text are classes, since `savetxt` writes any number as a float."""
    if len(values) <= 2 and not series.typed:
        return
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    like_classes = numbered or len(values) <= 2
    asking = f"{series.path} holds floats, yet all are whole; pass --task regress or classify"
    surely_not = many or len(values) > MAX_OUTPUTS or (series.typed and not like_classes)
    raise (NotClassesError if surely_not else InputError)(asking)
