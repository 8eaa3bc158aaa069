"""The flags that say how to read row files."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from eigenstream.launch.options import option

if TYPE_CHECKING:
    from eigenstream.store.formats.base import Selection


@dataclass(frozen=True)
class RowFlags:
    """Which part of each file is its rows."""

    column: Annotated[str | None, option("The column or array that holds the rows.")] = None
    skip_missing: Annotated[
        bool, option("Skip and count rows with a null vector or label.", None, "--skip-missing")
    ] = False

    def selection(self, *beside: str) -> "Selection":
        """`beside` names the columns that hold labels, weights or ids."""
        from eigenstream.store.formats.base import Selection

        return Selection(self.column, beside, self.skip_missing)
