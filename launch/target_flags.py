"""The flags that give rows their targets."""

from dataclasses import dataclass
from typing import Annotated

from eigenstream.launch.options import option


@dataclass(frozen=True)
class TargetFlags:
    """The files that give each row its target and its weight."""

    targets: Annotated[list[str] | None, option("One target a row: .npy, Parquet or .txt.")] = None
    target_column: Annotated[str | None, option("The Parquet column of the targets.")] = None
    sample_weight: Annotated[
        list[str] | None, option("One weight a row: .npy, Parquet or .txt.")
    ] = None
    weight_column: Annotated[str | None, option("The Parquet column of the weights.")] = None
