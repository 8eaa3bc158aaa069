"""How far a compressed file may expand. See docs/files.md."""

from pathlib import Path

from eigenstream.core.errors import LimitError
from eigenstream.store.locations import stamp
from eigenstream.store.text import MAX_EXPANSION

FREE_BYTES = 1 << 28  # which any file may expand to, so that small constant ones are read
MAX_PIECE = 1 << 30  # bytes of a chunk or a record batch, which a library decodes whole
MAX_WIDTH = 1 << 22


def check_expansion(
    path: Path, expanded: int, limit: float | None, stored: int | None = None
) -> None:
    """`stored` is how many bytes gave that many, if not the whole file's."""
    limit = limit or MAX_EXPANSION
    if expanded > FREE_BYTES and expanded > limit * (stored or stamp(path).size):
        raise LimitError(
            f"{path} expands more than the limit of {limit:g} times; "
            "if that is right, raise --max-expansion"
        )


def check_piece(path: Path, nbytes: int, piece: str) -> None:
    if nbytes > MAX_PIECE:
        raise LimitError(
            f"{path} has a {piece} of {nbytes >> 20:,} MiB, past the limit of "
            f"{MAX_PIECE >> 20:,} MiB; save it in smaller ones"
        )


def check_width(path: Path, width: int) -> None:
    if width > MAX_WIDTH:
        raise LimitError(f"{path} has rows of width {width:,}, past the limit of {MAX_WIDTH:,}")
