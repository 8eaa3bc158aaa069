"""Refusing a place for a result or a summary, if writing there would lose something.

Readers are imported only for a file that is in the way, as they need torch and `export` does not.
"""

from collections.abc import Iterable
from pathlib import Path

from eigenstream.core.errors import DamagedError, InputError
from eigenstream.launch.console import counted
from eigenstream.store.atomic import check_writable
from eigenstream.store.locations import fresh_stamps
from eigenstream.store.result_files import is_result

_ELSE = "remove it, or write elsewhere"


def check_result_place(path: Path) -> None:
    if _is_taken(path) and not is_result(path):
        from eigenstream.store.summaries import is_summary

        if is_summary(path):
            raise InputError(
                f"{path} is a summary, which a result would replace; give it to --summary instead"
            )
        if _holds_data(path):
            raise InputError(f"{path} holds data, which a result would replace; {_ELSE}")


def check_summary_place(path: Path, marks: Iterable[int] | None) -> None:
    """`marks` are those of the files that the new summary stands for, if they are known yet."""
    from eigenstream.store.summaries import is_summary, load_summary

    if not _is_taken(path):
        return
    if not is_summary(path):
        raise InputError(f"{path} is not a summary, and would be lost; {_ELSE}")
    if marks is None:
        return
    try:
        held = load_summary(path)
    except DamagedError:
        return
    if lost := held.provenance.marks.difference(marks):
        raise InputError(
            f"{path} stands for {counted(len(lost), 'other file')}, which would be lost; "
            f"to add to it, give it to merge as an input too, or else remove it"
        )


def _holds_data(path: Path) -> bool:
    """A result does not, and neither does a damaged file."""
    from eigenstream.store.formats import is_data, open_table
    from eigenstream.store.formats.base import Source

    try:
        return is_data(path) and bool(open_table(Source(path)).names)
    except InputError:
        return False


def _is_taken(path: Path) -> bool:
    check_writable(path)
    found = fresh_stamps([path])[0]
    return bool(found and found.size)
