"""The flags that give rows their targets."""

from dataclasses import dataclass
from typing import Annotated

from eigenstream.launch.options import option

_PANEL = "Targets and weights"


@dataclass(frozen=True)
class TargetFlags:
    """The files or columns that give each row its target and its weight."""

    targets: Annotated[
        list[str] | None, option("Files of targets: a row format, or .txt with one a line.", _PANEL)
    ] = None
    target_column: Annotated[
        list[str] | None,
        option("Their column; without --targets, beside the rows. Repeat it for several.", _PANEL),
    ] = None
    sample_weight: Annotated[
        list[str] | None, option("Files of weights, like those of targets.", _PANEL)
    ] = None
    weight_column: Annotated[
        str | None, option("Their column: in those files, or beside the rows or targets.", _PANEL)
    ] = None
    id_column: Annotated[
        list[str] | None,
        option(
            "Pair the files with the rows by NAME, or ROWS_NAME=NAME. Repeat it for several.",
            _PANEL,
        ),
    ] = None
    keep_label: Annotated[
        list[str] | None, option("A word such as NA or None that is a class's name.", _PANEL)
    ] = None
