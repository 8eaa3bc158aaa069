"""The flags that say how to read row files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from eigenstream.core.errors import InputError
from eigenstream.launch.console import say
from eigenstream.launch.options import option

if TYPE_CHECKING:
    from eigenstream.store.formats.base import RowFile, Selection
    from eigenstream.store.results import Result

_COLUMN = "The column or array of the rows. For a column a dimension: e0:e7, 'e*', or repeat it."
_SKIP = "Skip and count rows with a null or NaN in their vector, or a null label."
_EXPANSION = "How many times its size a large compressed file may expand to. By default, 200."
_ABSENT = "Read a chunk that an HDF5 or Zarr array lacks as its fill value, and not as damage."
_HEADER = "Whether a CSV file's first line names its columns, where that is in doubt."
_SEPARATOR = "What stands between a CSV file's cells: one character, tab or space."
_DECIMAL = "A CSV file's decimal mark. By default, a point."
_QUOTE = "The character that quotes a CSV file's cells, or '' for none. By default, \"."


@dataclass(frozen=True)
class RowFlags:
    """Which part of each file is its rows."""

    columns: Annotated[list[str] | None, option(_COLUMN, None, "--column")] = None
    skip_missing: Annotated[bool, option(_SKIP, None, "--skip-missing")] = False
    max_expansion: Annotated[float | None, option(_EXPANSION, min=1)] = None
    fill_absent: Annotated[bool, option(_ABSENT, None, "--fill-absent")] = False
    header: Annotated[bool | None, option(_HEADER, None, "--header/--no-header")] = None
    separator: Annotated[str | None, option(_SEPARATOR)] = None
    decimal: Annotated[Literal[".", ","] | None, option(_DECIMAL)] = None
    quote: Annotated[str | None, option(_QUOTE)] = None

    @property
    def details(self) -> tuple[object, ...]:
        """For a job's fingerprint: the flags that change how text is read, if any is given."""
        stated = self.header, self.separator, self.decimal, self.quote
        return stated if any(flag is not None for flag in stated) else ()

    @property
    def column(self) -> str | tuple[str, ...] | None:
        if not self.columns:
            return None
        return self.columns[0] if len(self.columns) == 1 else tuple(self.columns)

    def selection(self, *beside: str, fitted: "Result | None" = None) -> "Selection":
        """`beside` names the columns of labels, weights or ids, and `fitted` knows its own."""
        from eigenstream.store.formats.base import Selection, Spelling

        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(
            self.separator or "", self.separator
        )
        for flag, mark in (("--separator", separator), ("--quote", self.quote)):
            if mark and (len(mark) > 1 or not mark.isascii() or mark in "\r\n"):
                raise InputError(f"{flag} takes one ASCII character, not {mark!r}")
        if separator and separator == self.quote:
            raise InputError("--separator and --quote must differ")
        stated = Spelling(self.header, separator or None, self.decimal, self.quote)
        limits = self.skip_missing, self.max_expansion, self.fill_absent
        names = ((), "") if fitted is None else (fitted.columns, fitted.vectors)
        return Selection(self.column, beside, *limits, stated, *names)

    def warn_of_other_vectors(self, files: "Sequence[RowFile]", fitted: "Result") -> None:
        """Unless the user has named them."""
        others = (file for file in files if file.vector_name not in ("", fitted.vectors))
        if fitted.vectors and not self.columns and (file := next(others, None)):
            say(
                f"warning: the result was fitted on {fitted.vectors!r}, which {file.path} lacks, "
                f"so {file.vector_name!r} is read; name it with --column if that is meant"
            )
