"""Class labels as files spell them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import IGNORED_LABEL, Label

# How pandas, R, spreadsheets, databases and `str` write a value that is missing.
MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "None", "NULL", "null", "\\N"]
)
NO_CLASS = -1  # in a Hugging Face ClassLabel
TRUTHS = {"False": 0, "false": 0, "FALSE": 0, "True": 1, "true": 1, "TRUE": 1}
_WHOLE = re.compile(r"[-+]?[0-9]{1,19}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[-+]?inf|nan", re.IGNORECASE)


def number_in(text: str) -> int | float | None:
    """The number that the text spells, if it spells one. A whole one is an integer."""
    if _WHOLE.fullmatch(text := text.strip()):
        return int(text)
    if not _NUMBER.fullmatch(text):
        return None
    return int(number) if (number := float(text)).is_integer() else number


def is_ignored(label: object) -> bool:
    """Whether it is −100, as a number or as text."""
    return (number_in(label) if isinstance(label, str) else label) == IGNORED_LABEL


def brief(value: object) -> str:
    """A value for a message of one line."""
    return repr(f"{value[:40]}…" if isinstance(value, str) and len(value) > 40 else value)


def lookalikes(words: Iterable[str]) -> tuple[str, str] | None:
    """The first two that differ only in case, outer spaces or Unicode form."""
    firsts: dict[str, str] = {}
    for word in words:
        plain = unicodedata.normalize("NFKC", word).strip().casefold()
        if (first := firsts.setdefault(plain, word)) != word:
            return first, word
    return None


def one_numbering(files: Mapping[Path, tuple[str, ...]]) -> tuple[str, ...]:
    """The names of the classes' codes, in which all the files that give any must agree."""
    paths = {names: path for path, names in files.items() if names}
    if len(paths) > 1:
        (ours, one), (theirs, other), *_ = paths.items()
        raise InputError(
            f"{other} numbers its classes {listed(theirs)}, but {one} has {listed(ours)}; "
            "number them alike, or save the labels as names"
        )
    return next(iter(paths), ())


class Spellings:
    """Finds a known label in a file that saved it as another type: 1 as "1", "1.0" or "True".

    `names` has the name of each label that is a code.
    """

    def __init__(self, labels: Sequence[Label], names: Sequence[str] = ()) -> None:
        self._labels, self._codes = set(labels), {name: code for code, name in enumerate(names)}
        self._textual = any(isinstance(label, str) for label in labels)
        numbers = {label: _value_of(label) for label in labels if isinstance(label, str)}
        uses = Counter(numbers.values())
        self._by_number = {n: label for label, n in numbers.items() if uses[n] == 1}

    def label_of(self, given: Label, names: Sequence[str] = ()) -> Label:
        """In the known labels' type where it can be. `names` are those of its own file's codes."""
        if not isinstance(given, str):
            if 0 <= given < len(names) and (self._codes or self._textual):
                return self._codes.get(names[given], names[given])
            return self._by_number.get(given, str(given)) if self._textual else given
        if self._textual:
            other = given in TRUTHS and given not in self._labels
            return self._by_number.get(TRUTHS[given], given) if other else given
        number = self._codes.get(given, _value_of(given))
        return number if isinstance(number, int) else given


def _value_of(text: str) -> int | float | None:
    return TRUTHS.get(text, number_in(text))
