"""Folders that keep a list of their own files: table formats, Spark's, and `save_to_disk`'s.

Such a folder also holds files that are no longer, or never were, among its rows.
"""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.store.delta import LOG, delta_files
from eigenstream.store.formats.base import Source
from eigenstream.store.locations import in_parallel, is_local, read_whole
from eigenstream.store.spark import Stray, strays
from eigenstream.store.tree import Entry, Tree
from eigenstream.store.urls import DeniedError, is_web

log = logging.getLogger("eigenstream")

_IN_TABLES = (".parquet", ".avro", ".orc")
_ABOUT_SAVED = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


@dataclass(frozen=True)
class _Table:
    """A Delta table, as seen from one of its folders."""

    root: Path
    files: Mapping[str, Source]
    prefix: str  # of the names of that folder's files


class Manifests:
    """Holds found files to the lists of the folders that they are in."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._roots: dict[Path, str | None] = {}  # the kind of table that each folder is
        self._deltas: dict[Path, Mapping[str, Source]] = {}
        self._tables: dict[Path, _Table | None] = {}
        self._shards: dict[Path, set[str] | None] = {}
        self._strays: dict[Path, Stray | None] = {}
        self.logged: dict[Path, Source] = {}  # what a Delta log says of each file

    def current(self, base: Path, entries: Sequence[Entry], *, alone: bool) -> list[Entry]:
        """Those of one input's files that count. It is `alone` if there is no other input."""
        if is_web(base):
            return list(entries)
        entries = [entry for entry in entries if self._is_saved_data(entry, alone)]
        self._refuse_splits(entries)
        folders = {entry.path.parent for entry in entries if entry.path.suffix in _IN_TABLES}
        self._look_above(folders | {base} if folders else folders)
        kept = [entry for entry in entries if self._is_in_its_table(entry, folders)]
        if folders and not any(entry.named for entry in entries):
            self._refuse_lost(base, folders)
        return kept if alone and entries and entries[0].named else self._committed(kept)

    def _committed(self, entries: list[Entry]) -> list[Entry]:
        """Without the parts that Spark's own readers pass over."""
        parts = [
            e for e in entries if e.path.name.startswith("part-") and e.path not in self.logged
        ]
        above = {folder: _up_partitions(folder) for folder in {e.path.parent for e in parts}}
        new = list({each for folders in above.values() for each in folders} - self._strays.keys())
        self._strays.update(zip(new, in_parallel(self._strays_in, new, above), strict=True))
        left = []
        for entry in parts:
            tests = filter(None, map(self._strays.get, above[entry.path.parent]))
            if any(test(entry.path.name) for test in tests):
                left.append(entry)
        cause = "not committed by Spark, or since replaced"
        if named := next((entry.path for entry in left if entry.named), None):
            raise InputError(f"{named} was {cause}; give its folder")
        if left:
            log.warning("not reading %s: %s", listed([str(entry.path) for entry in left]), cause)
        return list(filterfalse(set(left).__contains__, entries))

    def _strays_in(self, folder: Path) -> Stray | None:
        try:
            self._tree.entries(folder)
        except (PermissionError, DeniedError):  # a reader of its files may have no right to list it
            return None
        return strays(self._tree, folder)

    def _is_saved_data(self, entry: Entry, alone: bool) -> bool:
        """Beside a saved dataset's shards lie its state, and the caches of any later `map`."""
        path = entry.path
        if entry.named and alone:
            return True
        if path.name == "state.json":
            return self._saved_shards(path.parent) is None
        if path.suffix != ".arrow":
            return path.name not in _ABOUT_SAVED
        if (shards := self._saved_shards(path.parent)) is not None:
            own = path.name in shards
        else:
            own = not (
                path.name.startswith("cache-") and self._holds(path.parent, "dataset_info.json")
            )
        if entry.named and not own:
            raise InputError(f"{path} is not one of its dataset's shards; give {path.parent}")
        return own

    def _saved_shards(self, folder: Path) -> set[str] | None:
        if folder not in self._shards:
            self._shards[folder] = None
            if not self._holds(folder, "state.json"):
                return None
            state = read_whole(folder / "state.json")
            try:
                shards = {each["filename"] for each in json.loads(state)["_data_files"]}
            except (ValueError, KeyError, TypeError):
                if self._holds(folder, "dataset_info.json"):
                    raise InputError(f"{folder / 'state.json'} is damaged") from None
                return None
            if lost := shards - self._tree.entries(folder).keys():
                raise InputError(f"{folder / min(lost)} is missing from its saved dataset")
            self._shards[folder] = shards
        return self._shards[folder]

    def _refuse_splits(self, entries: Sequence[Entry]) -> None:
        splits: dict[Path, list[str]] = {}
        for folder in {entry.path.parent for entry in entries if entry.path.suffix == ".arrow"}:
            if self._shards.get(folder) is not None:
                splits.setdefault(folder.parent, []).append(folder.name)
        for saved, names in splits.items():
            if len(names) > 1 and self._holds(saved, "dataset_dict.json"):
                example = saved / ("train" if "train" in names else min(names))
                raise InputError(
                    f"{saved} holds the splits {listed(sorted(names))}; "
                    f"give each one that you want, such as {example}"
                )

    def _look_above(self, folders: set[Path]) -> None:
        above = {each for folder in folders - self._tables.keys() for each in _ancestors(folder)}
        new = list(above - self._roots.keys())
        self._roots.update(zip(new, in_parallel(self._kind_of, new, folders), strict=True))
        for folder in folders - self._tables.keys():
            self._tables[folder] = self._table_of(folder)

    def _kind_of(self, folder: Path) -> str | None:
        """A folder above the input may be closed to its reader."""
        with suppress(PermissionError, DeniedError):
            if self._tree.is_folder(folder / LOG):
                return "Delta"
            if self._tree.is_folder(folder / ".hoodie"):
                return "Hudi"
            if folder.name == "data" and self._tree.is_folder(about := folder.parent / "metadata"):
                names = self._tree.entries(about)
                return "Iceberg" if any(".metadata.json" in name for name in names) else None
        return None

    def _table_of(self, folder: Path) -> _Table | None:
        for root, prefix in _ancestors(folder).items():
            if self._roots[root] == "Delta":
                if root not in self._deltas:
                    self._deltas[root] = delta_files(self._tree, root)
                return _Table(root, self._deltas[root], prefix)
            if kind := self._roots[root]:
                table = root.parent if kind == "Iceberg" else root
                raise InputError(
                    f"{table} is an Apache {kind} table, whose files hold old rows too; "
                    "write its rows out as plain Parquet"
                )
        return None

    def _is_in_its_table(self, entry: Entry, folders: set[Path]) -> bool:
        path = entry.path
        table = self._tables[path.parent] if path.parent in folders else None
        if table is None or path.suffix not in (*_IN_TABLES, ".bin"):
            return True
        if source := table.files.get(table.prefix + path.name):
            self.logged[path] = replace(source, path=path)
        elif entry.named:
            raise InputError(f"{path} is not now part of its Delta table; give {table.root}")
        return source is not None

    def _refuse_lost(self, base: Path, folders: set[Path]) -> None:
        """Every file that a log lists under the input must be there."""
        tables = {table.root: table for each in folders if (table := self._tables[each])}
        within = self._tables[base]
        for root, table in tables.items():
            prefix = within.prefix if within and within.root == root else ""
            wanted = [root / name for name in table.files if name.startswith(prefix)]
            for path, kind in zip(
                wanted, in_parallel(self._tree.kind, wanted, [root]), strict=True
            ):
                if kind is None:
                    raise InputError(f"{path} is missing from its Delta table")

    def _holds(self, folder: Path, name: str) -> bool:
        return self._tree.kind(folder / name) is not None


def _up_partitions(folder: Path) -> list[Path]:
    """A folder and, if it is a partition, those above it as far as its table's."""
    return [folder, *(_up_partitions(folder.parent) if "=" in folder.name else ())]


def _ancestors(folder: Path) -> dict[Path, str]:
    """A folder and those above it, by its name and through any links, each with the way down."""

    def upwards(path: Path) -> Iterator[tuple[Path, str]]:
        prefix = ""
        for each in (path, *path.parents):
            yield each, prefix
            prefix = f"{each.name}/{prefix}"

    if not is_local(folder):
        return dict(upwards(folder))
    named = Path(os.path.abspath(folder))  # noqa: PTH100
    return dict(upwards(named) if ".." not in folder.parts else ()) | dict(
        upwards(folder.resolve())
    )
