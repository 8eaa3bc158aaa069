"""Class labels as files spell them."""

import re

from eigenstream.core.heads.targets import IGNORED_LABEL

# How pandas, R, spreadsheets, databases and `str` write a value that is missing.
MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "None", "NULL", "null", "\\N"]
)
NO_CLASS = -1  # in a Hugging Face ClassLabel
TRUTHS = {"False": 0, "false": 0, "FALSE": 0, "True": 1, "true": 1, "TRUE": 1}
_PADDED = re.compile(r"[-+]?0[0-9]+")
_WHOLE = re.compile(r"[-+]?[0-9]{1,19}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[-+]?inf|nan", re.IGNORECASE)


def number_in(text: str) -> int | float | None:
    """The number that the text spells, if it spells one. A whole one is an integer."""
    if _WHOLE.fullmatch(text := text.strip()):
        return int(text)
    if not _NUMBER.fullmatch(text):
        return None
    return int(number) if (number := float(text)).is_integer() else number


def whole_in(text: str) -> int | None:
    """The integer that a label's text stands for. Padded digits, as in 007, are a name."""
    number = None if _PADDED.fullmatch(text) else number_in(text)
    limit = 2**63 if text.lstrip("+-").isdigit() else 2**53
    return number if isinstance(number, int) and abs(number) < limit else None


def is_ignored(label: object) -> bool:
    """Whether it is −100, as a number or as text."""
    return (number_in(label) if isinstance(label, str) else label) == IGNORED_LABEL


def brief(value: object) -> str:
    """A value for a message of one line."""
    return repr(f"{value[:40]}…" if isinstance(value, str) and len(value) > 40 else value)
