"""Whether two spellings are one class, for a fit of several files, `merge` and `evaluate` alike."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import Label
from eigenstream.store.labels import TRUTHS, number_in, whole_in

_POINTED = re.compile(r"(-?[0-9]+)\.0*")
_BITS = TRUTHS | {"0": 0, "1": 1}


@dataclass(frozen=True)
class Vocabulary:
    """Labels, as one file, summary or head spells them."""

    source: object  # for a message
    labels: Sequence[Label]
    names: tuple[str, ...] = ()  # that they stand for, if they are a ClassLabel's codes


def spelled_alike(given: Sequence[Vocabulary]) -> list[Vocabulary]:
    """The same labels, all of one type, and equal where they are one class."""
    given = _decoded(given)
    common = _common({label for each in given for label in each.labels})
    return [Vocabulary(v.source, [common[x] for x in v.labels], v.names) for v in given]


def among(known: Vocabulary, given: Vocabulary) -> list[Label]:
    """The given labels as the known ones are spelled. A new one has their type, if it can."""
    ours, theirs = spelled_alike([known, given])
    spelling = dict(zip(ours.labels, known.labels, strict=True))
    taken, numbered = set(known.labels), not any(isinstance(x, str) for x in known.labels)

    def found(label: Label, common: Label) -> Label:
        if label in taken and known.names == given.names:
            return label
        if common in spelling:
            return spelling[common]
        number = whole_in(str(common)) if numbered else None
        return str(common) if number is None or number in taken else number

    return list(map(found, given.labels, theirs.labels))


def doubt_between(own: Collection[Label], theirs: Collection[Label]) -> str:
    """Words for a sign that two sources, though `spelled_alike`, call one class two things."""
    kinds = [{number_in(str(label)) is None for label in each} for each in (own, theirs)]
    if kinds in ([{True}, {False}], [{False}, {True}]):
        first, second = (min(map(str, each)) for each in (own, theirs))
        return f"{first!a:.40} and {second!a:.40}, as one has text, and one numbers"
    return twins(own, theirs)


def twins(own: Collection[Label], theirs: Collection[Label]) -> str:
    """Words for a label of each that the other lacks, if they are lookalikes, or 01 and 1."""
    ours, others = (sorted(map(str, {*a} - {*b})) for a, b in ((own, theirs), (theirs, own)))
    looks = {_look(word, numbers=True): word for word in ours}
    pairs = ((looks.get(_look(word, numbers=True)), word) for word in others)
    return next((f"{a!a:.40} and {b!a:.40}" for a, b in pairs if a is not None), "")


def lookalikes(words: Iterable[str]) -> tuple[str, str] | None:
    """The first two that differ only in case, outer spaces or Unicode form."""
    firsts: dict[object, str] = {}
    for word in words:
        if (first := firsts.setdefault(_look(word), word)) != word:
            return first, word
    return None


def one_numbering(files: Mapping[Path, tuple[str, ...]]) -> tuple[str, ...]:
    """The names of the classes' codes, for a reader that takes the codes as they are."""
    paths = {names: path for path, names in files.items() if names}
    if len(paths) > 1:
        (ours, one), (theirs, other), *_ = paths.items()
        raise InputError(
            f"{other} numbers its classes {listed(theirs)}, but {one} has {listed(ours)}; "
            "number them alike, or save the labels as names"
        )
    names = next(iter(paths), ())
    if misleads(names) and (plain := [path for path, own in files.items() if not own]):
        raise _codes_or_names(plain[0], Vocabulary(paths[names], (), names))
    return names


def misleads(names: Sequence[str]) -> bool:
    """Whether a plain number could be one class's code, and another's name."""
    return any(_value(name) not in (None, code) for code, name in enumerate(names))


def _decoded(given: Sequence[Vocabulary]) -> Sequence[Vocabulary]:
    """Codes stay if all share a numbering. Otherwise each gives way to its name."""
    if not (numberings := {each.names: each for each in given if each.names}):
        return given
    plain = [each for each in given if not each.names and _are_numbers(each.labels)]
    if plain and _are_codes(plain, [*numberings.values()]):
        names = next(iter(numberings))
        given = [
            Vocabulary(each.source, [*map(int, each.labels)], names) if each in plain else each
            for each in given
        ]
    if len({each.names for each in given}) == 1:
        return given
    return [Vocabulary(each.source, _names_of(each)) if each.names else each for each in given]


def _are_numbers(labels: Sequence[Label]) -> bool:
    return all(str(whole_in(str(label))) == str(label) != "None" for label in labels)


def _are_codes(plain: Sequence[Vocabulary], coded: Sequence[Vocabulary]) -> bool:
    """Numbers beside a ClassLabel are its names, or codes that have lost theirs, as in pandas."""
    numbers = {int(label) for each in plain for label in each.labels}
    names = coded[0].names
    as_names = numbers <= {_value(name) for each in coded for name in each.names}
    as_codes = len(coded) == 1 and numbers <= set(range(len(names)))
    if as_codes and not (as_names and any(_value(names[n]) != n for n in numbers)):
        return True
    if as_names and not as_codes:
        return False
    raise _codes_or_names(plain[0].source, coded[0])


def _codes_or_names(source: object, coded: Vocabulary) -> InputError:
    return InputError(
        f"the numbers in {source} are not plainly the codes or the names of the classes in "
        f"{coded.source}, {listed(coded.names)}; save both as a ClassLabel, or neither"
    )


def _names_of(coded: Vocabulary) -> list[Label]:
    """Names that are all whole numbers are integers, as in a text file."""
    wholes = [whole for name in coded.names if (whole := whole_in(name)) is not None]
    names = dict[Label, Label](
        enumerate(wholes if len(wholes) == len(coded.names) else coded.names)
    )
    if strays := [label for label in coded.labels if label not in names]:
        raise InputError(f"{coded.source} has the code {strays[0]}, which its ClassLabel lacks")
    return [names[label] for label in coded.labels]


def _common(labels: Collection[Label]) -> dict[Label, Label]:
    """A number has lost its spelling, so it takes that of the one text that has its value."""
    words = sorted(label for label in labels if isinstance(label, str))
    numbers = [label for label in labels if not isinstance(label, str)]
    if all(word in TRUTHS for word in words) and (numbers or not words):
        return {label: TRUTHS.get(str(label), label) for label in labels}
    common: dict[Label, Label] = {}
    by_value: dict[object, list[str]] = {}
    for word in words:
        by_value.setdefault(TRUTHS.get(word, number_in(word)), []).append(word)
    boolean = all(word in _BITS for word in words)
    for word in words:
        pointed = _POINTED.fullmatch(word)
        plain = pointed[1] if pointed and pointed[1] in labels else word
        common[word] = by_value[_BITS[word]][0] if boolean else plain
    for number in numbers:
        spellings = {common[word] for word in by_value.get(number, ())}
        common[number] = spellings.pop() if len(spellings) == 1 else str(number)
    return common


def _value(name: str) -> int | None:
    return TRUTHS.get(name, whole_in(name))


def _look(word: str, *, numbers: bool = False) -> object:
    number = number_in(word) if numbers and word.strip().isdecimal() else None
    return unicodedata.normalize("NFKC", word).strip().casefold() if number is None else number
