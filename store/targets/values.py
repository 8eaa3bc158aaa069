"""Reading a series once: as numbers, or as a code for each distinct value."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import Values
from eigenstream.store.labels import MISSING, TRUTHS, brief, number_in
from eigenstream.store.targets.columns import AS_FLAGS, Series
from eigenstream.store.targets.spool import Spool

MOST_CODES = 1 << 16  # far more than there may be classes, since ids may pair only some of them
NULL = -1  # the code of no value
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_NUMBERS = re.compile(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?([,; \t]+[-+]?[0-9.]+(e[-+]?[0-9]+)?)+", re.I)

Spelling = int | float | str


class Form(NamedTuple):
    """How a file holds its labels. A value means one thing only in files of one form."""

    text: bool
    typed: bool
    classes: tuple[str, ...]


class NotClassesError(InputError):
    """The values can only be regression targets, if anything."""


class Codes:
    """The distinct values, as their files spell them, and the code of each row's."""

    def __init__(self, series: Series, *, may_regress: bool) -> None:
        self._series, self._may_regress = series, may_regress
        self._codes: dict[Form, dict[Spelling, int]] = {}
        self.spellings: list[Spelling] = []
        self.files: list[int] = []  # the first that has each
        self.floats = False  # whether any number was saved or spelled as one
        self.spool = Spool((self._coded(*each) for each in series), np.int32)

    def by_form(self) -> dict[Form, list[int]]:
        return {form: list(known.values()) for form, known in self._codes.items()}

    def _coded(self, place: int, batch: Values) -> NDArray[Any]:
        series, kind = self._series, batch.dtype.kind
        if batch.shape[1] != 1:
            error = NotClassesError if kind == "f" or not series.typed else InputError
            raise error(_needs_labels(series, "regress or multi-label"))
        _check_kind(batch, series, "a label")
        self.floats |= kind == "f"
        present = ~np.ma.getmaskarray(batch) & (batch.data == batch.data)
        values = batch.data[present].tolist()
        column = series.columns[file := series.file_of(place)]
        known = self._codes.setdefault(Form(kind in "UO", column.typed, column.classes), {})
        for value in dict.fromkeys(values):
            if value not in known:
                self._check(value)
                known[value] = len(self.spellings)
                self.spellings.append(value)
                self.files.append(file)
        codes = np.full(batch.shape, NULL)
        codes[present] = list(map(known.__getitem__, values))
        return codes

    def _check(self, value: Spelling) -> None:
        series, number = self._series, value
        if isinstance(value, str):
            spelled = self._may_regress and not series.typed and value.strip() not in MISSING
            number = (number_in(value) or 0) if spelled else 0
            plain = value.strip().removeprefix("-").isdigit()
            self.floats |= spelled and number_in(value) is not None and not plain
        if isinstance(number, float) and not number.is_integer():
            raise NotClassesError(_needs_labels(series, "regress"))
        if len(self.spellings) == MOST_CODES:
            raise (NotClassesError if self.floats else InputError)(
                f"{series.path} has over {MOST_CODES:,} distinct labels; "
                "pass --task regress, or --target-column with the column of the classes"
            )


def numbers(series: Series, meant: str, *, flags: bool = False) -> Spool:
    """A missing one is NaN. A line of text may hold several `flags`."""

    def batches() -> Iterator[NDArray[Any]]:
        width = 0
        for place, batch in series:
            _check_kind(batch, series, meant)
            if batch.dtype.kind in "UO":
                words = _words(batch)
                if flags and words.shape[1] == 1:
                    words = _split(words, width, series, place)
                values = _parsed(words, meant, series, place)
            else:
                values = np.where(np.ma.getmaskarray(batch), np.nan, batch.data.astype(np.float64))
            if flags and values.shape[1] < 2:
                raise InputError(f"{series.path} needs two or more flags a row for multi-label")
            wrong = (values != 0) & (values != 1) & ~np.isnan(values) if flags else np.isinf(values)
            if wrong.any():
                row, column = np.argwhere(wrong)[0]
                found = f"{values[row, column]:g}, which is not {meant}"
                raise InputError(f"{series.where(place + int(row))} has {found}")
            width = values.shape[1]
            yield values

    return Spool(batches(), np.float16 if flags else np.float64)


def hint_for(word: str) -> str:
    """Why a word that is nearly a number is none."""
    if _NUMBERS.fullmatch(word):
        return (
            "; write one number a line with no decimal comma, or name a file of columns .csv, "
            "or pass --task multi-label for flags"
        )
    return ""


def _needs_labels(series: Series, tasks: str) -> str:
    return f"{series.path} needs one integer or string label a row, or --task {tasks}"


def _check_kind(batch: Values, series: Series, meant: str) -> None:
    if batch.dtype.kind not in "fiubUO":
        raise InputError(f"{series.path} holds {batch.dtype} values, and none can be {meant}")


def _words(batch: Values) -> NDArray[Any]:
    words = batch.data.astype(object)
    words[np.ma.getmaskarray(batch)] = ""
    return words


def _split(lines: NDArray[Any], width: int, series: Series, place: int) -> NDArray[Any]:
    """Commas, semicolons or spaces part the flags."""
    rows = [[] if line in MISSING else _SEPARATOR.split(line) for line in lines[:, 0]]
    if listed := next((line for line in lines[:, 0] if line.startswith(("['", '["'))), None):
        raise InputError(f"{series.path} has {brief(listed)}; {AS_FLAGS}")
    width = width or next(filter(None, map(len, rows)), 0)
    if not width:
        raise InputError(f"{series.where(place)} has no flags, nor have the {len(rows):,} after it")
    for row, own in enumerate(rows):
        if own and len(own) != width:
            raise InputError(f"{series.where(place + row)} has {len(own)} flags, not {width}")
    return np.array([own or [""] * width for own in rows], object)


def _parsed(words: NDArray[Any], meant: str, series: Series, place: int) -> NDArray[Any]:
    values = np.empty(words.size)
    for index, word in enumerate(words.flat):
        try:
            values[index] = TRUTHS.get(word, word)
        except ValueError:
            if word.strip() not in MISSING:
                where = series.where(place + index // words.shape[1])
                found = f"{brief(word)}, which is not {meant}{hint_for(word)}"
                raise InputError(f"{where} has {found}") from None
            values[index] = np.nan
    return values.reshape(words.shape)
