"""The parts that Spark has left in a folder, and that are not among its rows."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.store.locations import in_parallel, read_whole
from eigenstream.store.tree import Tree

Stray = Callable[[str], bool]  # of a file's name
_STREAM_LOG = "_spark_metadata"
_BATCH = re.compile(r"(\d+)(\.compact)?")
_TRANSACTION = re.compile(r"-tid-(\d+)-")


def strays(tree: Tree, folder: Path) -> Stray | None:
    """A test for the files in a folder and its partitions, if Spark keeps a list there."""
    entries = tree.entries(folder)
    _refuse_unfinished(tree, folder)
    if entries.get(_STREAM_LOG) == "folder":
        return _unlogged(tree, folder / _STREAM_LOG)
    if any(name.startswith(("_started_", "_committed_")) for name in entries):
        return _uncommitted(folder, entries)
    return None


def _refuse_unfinished(tree: Tree, folder: Path) -> None:
    """Parts move out of `_temporary` one by one, and then `_SUCCESS` is written."""
    entries, waiting = tree.entries(folder), folder / "_temporary"
    open_ended = entries.get(waiting.name) == "folder" and "_SUCCESS" not in entries
    if open_ended and any(tree.every_file(waiting)):
        raise InputError(
            f"{folder} is not yet written in full, since {waiting} holds parts; "
            "let its writer finish, or remove that folder to read what is there"
        )


def _unlogged(tree: Tree, log: Path) -> Stray:
    """A stream lists each batch's parts. Now and then it lists all of them, as a compact batch."""
    batches = [match for name in tree.entries(log) if (match := _BATCH.fullmatch(name))]
    first = max((int(match[1]) for match in batches if match[2]), default=0)
    files = [log / match[0] for match in batches if int(match[1]) >= first]

    def added(text: bytes) -> list[str]:
        _, *parts = text.splitlines()  # the first line is a version
        return [json.loads(part)["path"].rpartition("/")[2] for part in parts]

    logged = _names_in(files, added)
    return lambda name: name.startswith("part-") and name not in logged


def _uncommitted(folder: Path, entries: Collection[str]) -> Stray:
    """Databricks marks the start of each write, and at its end lists the parts that it replaced."""
    commits = [folder / name for name in entries if name.startswith("_committed_")]
    removed = _names_in(commits, lambda text: list(json.loads(text).get("removed", ())))

    def stray(name: str) -> bool:
        write = match[1] if (match := _TRANSACTION.search(name)) else None
        unfinished = f"_started_{write}" in entries and f"_committed_{write}" not in entries
        return unfinished or name in removed

    return stray


def _names_in(lists: list[Path], parse: Callable[[bytes], list[str]]) -> set[str]:
    def names(path: Path) -> set[str]:
        try:
            return set(parse(read_whole(path)))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path}, which lists Spark's parts, is damaged") from None

    return set[str]().union(*in_parallel(names, lists, lists[:1]))
