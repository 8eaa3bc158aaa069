"""The flags that say how to read row files."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from eigenstream.launch.options import option

if TYPE_CHECKING:
    from eigenstream.store.formats.base import Selection

_COLUMN = "The column or array of the rows. For a column a dimension: e0:e7, 'e*', or repeat it."
_SKIP = "Skip and count rows with a null or NaN in their vector, or a null label."
_EXPANSION = "How many times its size a large compressed file may expand to. By default, 200."


@dataclass(frozen=True)
class RowFlags:
    """Which part of each file is its rows."""

    columns: Annotated[list[str] | None, option(_COLUMN, None, "--column")] = None
    skip_missing: Annotated[bool, option(_SKIP, None, "--skip-missing")] = False
    max_expansion: Annotated[float | None, option(_EXPANSION, min=1)] = None

    @property
    def column(self) -> str | tuple[str, ...] | None:
        if not self.columns:
            return None
        return self.columns[0] if len(self.columns) == 1 else tuple(self.columns)

    def selection(self, *beside: str, fitted: tuple[str, ...] = ()) -> "Selection":
        """`beside` names the columns of labels, weights or ids, and `fitted` a result's own."""
        from eigenstream.store.formats.base import Selection

        return Selection(self.column, beside, self.skip_missing, self.max_expansion, fitted=fitted)
