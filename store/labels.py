"""Class labels as files spell them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from eigenstream.core.heads.targets import IGNORED_LABEL, Label

# How pandas, R, spreadsheets, databases and `str` write a value that is missing.
MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "None", "NULL", "null", "\\N"]
)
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


class Spellings:
    """Finds a known label in a file that saved it as another type: 1 as "1" or as "1.0"."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._textual = any(isinstance(label, str) for label in labels)
        numbers = {label: number_in(label) for label in labels if isinstance(label, str)}
        uses = Counter(numbers.values())
        self._by_number = {n: label for label, n in numbers.items() if uses[n] == 1}

    def label_of(self, given: Label) -> Label:
        """In the known labels' type where it can be, even if it is none of them."""
        if not isinstance(given, str):
            return self._by_number.get(given, str(given)) if self._textual else given
        number = None if self._textual else number_in(given)
        return number if isinstance(number, int) else given
