"""Folders on a disk or at a URL, each listed once: searching them, and matching globs."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from eigenstream.core.errors import InputError
from eigenstream.store import listings
from eigenstream.store.formats import is_store
from eigenstream.store.locations import filesystem, in_parallel, is_local, listing, reporting

Kind = Literal["file", "folder", "broken link", "pipe or device"]
WILDCARD = re.compile(r"[*?[]")
# What Spark, Hadoop, Delta, Dask, Python and macOS leave among data.
_BOOKKEEPING = re.compile(
    r"_(SUCCESS|temporary|logs|(common_|spark_)?metadata|delta_log|change_data|"
    r"symlink_format_manifest|(started|committed)_.*|_pycache__|_MACOSX)|lost\+found"
)
_PARENT: tuple[str, Kind] = "..", "folder"
_FEW = 16  # folders at a URL that are listed one by one, rather than all at once


@dataclass(frozen=True)
class Entry:
    """A file, or a folder that stands for one, as a Zarr store does."""

    path: Path
    kind: Kind
    named: bool = False  # by the user, in full
    matched: bool = False  # by a glob, rather than found in a folder
    aside: bool = False  # found under a name that begins with an underscore, so perhaps unwanted


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name))


class Tree:
    """What is in folders. Far ones are listed many at a time."""

    def __init__(self) -> None:
        self._entries: dict[str, dict[str, Kind]] = {}
        self._whole: dict[str, Kind | None] = {}  # URLs that have been listed to any depth

    def kind(self, path: Path) -> Kind | None:
        """None if nothing is there."""
        if is_local(path):
            return _local_kind(path)
        if path.name and (beside := self._entries.get(str(path.parent))) is not None:
            return beside.get(path.name)
        return self._list_whole(path)

    def is_folder(self, path: Path) -> bool:
        """At a URL this costs at most one request."""
        if is_local(path) or str(path.parent) in self._entries:
            return self.kind(path) == "folder"
        with reporting(path):
            fs, key = filesystem(path)
            return bool(fs.isdir(key))

    def entries(self, folder: Path) -> dict[str, Kind]:
        if (key := str(folder)) not in self._entries:
            self._entries[key] = _local_entries(folder) if is_local(folder) else _shallow(folder)
        return self._entries[key]

    def search(self, top: Path) -> Iterator[Entry]:
        """The files in a folder, to any depth, but for hidden ones and bookkeeping."""
        for folder, aside in self._folders(top):
            if is_store(entries := self.entries(folder)):
                yield Entry(folder, "folder", aside=aside)
                continue
            for name, kind in entries.items():
                if kind != "folder" and _is_shown(name):
                    yield Entry(folder / name, kind, aside=aside or name.startswith("_"))

    def every_file(self, top: Path) -> Iterator[Path]:
        """To any depth, under any name. Links to folders are not followed."""
        if not is_local(top):
            self._list_whole(top)
        for name, kind in self.entries(top).items():
            if kind != "folder":
                yield top / name
            elif not (is_local(top) and (top / name).is_symlink()):
                yield from self.every_file(top / name)

    def glob(self, base: Path, parts: Sequence[str]) -> dict[Path, Kind]:
        level: dict[Path, Kind] = {base: "folder"}
        for number, part in enumerate(parts, 1):
            folders = [path for path, kind in level.items() if kind == "folder"]
            if part == "**" and number == len(parts):  # a folder is searched in any case
                return dict.fromkeys(folders, "folder")
            if part == "**":
                level = dict.fromkeys(
                    (f for top in folders for f, _ in self._folders(top)), "folder"
                )
                continue
            self._prepare(base, folders)
            level = {
                folder / name: kind
                for folder in folders
                for name, kind in [*self.entries(folder).items(), _PARENT]
                if name == part or (fnmatchcase(name, part) and _is_matched(name, part))
            }
        self._prepare(base, [path for path, kind in level.items() if kind == "folder"])
        return level

    def _prepare(self, base: Path, folders: Sequence[Path]) -> None:
        if len(folders) > _FEW and not is_local(base):
            self._list_whole(base)
        in_parallel(self.entries, folders, folders[:1])

    def _folders(self, top: Path) -> Iterator[tuple[Path, bool]]:
        """A folder and those in it, each with whether it is set aside. Links are followed."""
        if not is_local(top):
            self._list_whole(top)
        level, seen = [(top, False)], dict[object, Path]()
        while level:
            folders = [folder for folder, _ in level]
            if is_local(top):
                for folder, own in zip(folders, in_parallel(identity, folders, [top]), strict=True):
                    if (first := seen.setdefault(own, folder)) != folder:
                        raise InputError(
                            f"{folder} is the same folder as {first}, by a link, so its files "
                            "would count twice; remove the link, or give the files by a glob"
                        )
                in_parallel(self.entries, folders, [top])
            yield from level
            level = [
                (folder / name, aside or (name.startswith("_") and "=" not in name))
                for folder, aside in level
                if not is_store(entries := self.entries(folder))
                for name, kind in sorted(entries.items())
                if kind == "folder" and _is_shown(name)
            ]

    def _list_whole(self, url: Path) -> Kind | None:
        if (key := str(url)) in self._whole:
            return self._whole[key]
        files = listing(url)
        folders: dict[str, dict[str, Kind]] = {}
        for name in filter(None, files):
            *names, own = name.split("/")
            folder = key
            for each in names:
                folders.setdefault(folder, {})[each] = "folder"
                folder = f"{folder}/{each}"
            folders.setdefault(folder, {})[own] = "file"
        self._entries |= folders
        self._whole |= dict.fromkeys(folders, "folder")
        return self._whole.setdefault(key, "file" if files else None)


def identity(path: Path) -> object:
    """What all the names of one file or folder share."""
    if is_local(path) and (found := path.stat()).st_ino:
        return found.st_dev, found.st_ino
    return str(path).replace("s3a://", "s3://", 1)


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and not is_bookkeeping(name)


def _is_matched(name: str, wildcard: str) -> bool:
    return _is_shown(name) or (name[:1] == wildcard[:1] and name != "..")


def _shallow(url: Path) -> dict[str, Kind]:
    listings.remember(url, inside := listings.children(url))
    return {name: "file" if found else "folder" for name, found in inside.items()}


def _local_entries(folder: Path) -> dict[str, Kind]:
    def kind(entry: os.DirEntry[str]) -> Kind:
        if entry.is_file(follow_symlinks=False):  # the listing says so, at no cost
            return "file"
        return _local_kind(Path(entry)) or "broken link"

    with os.scandir(folder) as inside:
        return {entry.name: kind(entry) for entry in inside}


def _local_kind(path: Path) -> Kind | None:
    if not path.exists():
        return "broken link" if path.is_symlink() else None
    mode = path.stat().st_mode
    return "folder" if stat.S_ISDIR(mode) else "file" if stat.S_ISREG(mode) else "pipe or device"
