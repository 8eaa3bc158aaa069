"""Tables whose cells are only ever text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from eigenstream.launch.console import printable


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """The first column is a name, and the rest are figures."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, heading in enumerate(headings):
        made.add_column(line(heading), justify="right" if place else "left", overflow="fold")
    for row in rows:
        made.add_row(*(line(str(cell)) for cell in row))
    return made
