"""The files that a command's names, folders and globs stand for. See docs/storage.md."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from urllib.parse import unquote

from eigenstream.core.errors import InputError
from eigenstream.store.formats import KINDS, is_data, is_own
from eigenstream.store.formats.base import Source
from eigenstream.store.locations import in_parallel, is_local, locate, stamp
from eigenstream.store.manifests import Manifests
from eigenstream.store.tree import WILDCARD, Entry, Tree, identity, is_bookkeeping
from eigenstream.store.urls import is_web

ABOUT = re.compile(r"(?i)(readme|licen[cs]e|notice|citation|changelog)(([._-].*)?\.(md|txt))?")
# Files that are often kept with rows, and are not rows. Any other might be, so it is refused.
_NOT_ROWS = re.compile(
    r"(?i)makefile|dockerfile|thumbs\.db|(md5|sha\d+)sums|.*:zone\.identifier|.*\.("
    r"md|rst|txt|pdf|html?|tex|bib|cff|log|out|err|"
    r"json|ya?ml|toml|ini|cfg|conf|lock|dvc|crc|md5|sha\d+|sig|asc|done|"
    r"py|pyc|ipynb|sh|sbatch|r|sql|"
    r"png|jpe?g|gif|svg|webp|bmp|tiff?|wav|flac|mp3|ogg|mp4|webm|mkv|avi|mov)"
)
# Spark, Hadoop and Beam write one of these for each task, even for a task with no rows.
_TEXT_PART = re.compile(r"(part-(\w-)?\d{5}[\w-]*|.*-\d{5}-of-\d{5})\.(csv|tsv|txt|jsonl?)")
_RANDOM = re.compile(
    r"(?i)([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{32,}"
    r"|(?<![0-9a-z])(?=\d*[a-f])[0-9a-f]{8,}(?![0-9a-z]))"
)
_NULL = "__HIVE_DEFAULT_PARTITION__"


def find_sources(patterns: Sequence[str], also: Sequence[str] = ()) -> list[Source]:
    """The data files, and those with `also` as their suffix. Any that cannot be read is refused."""
    return expand(patterns, partial(_data_among, also=tuple(also)), " or ".join([KINDS, *also]))


def find_rows(
    patterns: Sequence[str], without: Collection[Path]
) -> tuple[list[Source], list[Path]]:
    """The data files, and those passed over as `without`, which have another use such as labels."""
    others, passed = set(map(identity, without)), list[Path]()

    def choose(entries: list[Entry]) -> list[Entry]:
        whole = {entry for entry in entries if others and entry.kind in ("file", "folder")}
        used = {entry for entry in whole if not entry.named and identity(entry.path) in others}
        # Unless they are all the data, with the labels as one of their columns.
        if any(entry.kind == "folder" or is_data(entry.path) for entry in whole - used):
            passed.extend(entry.path for entry in entries if entry in used)
            entries = [entry for entry in entries if entry not in used]
        return _data_among(entries)

    return expand(patterns, choose, KINDS), passed


def placed_at_random(paths: Sequence[Path]) -> Path | None:
    """The first file that only a UUID or a hash puts after the one before it."""
    for pair in pairwise(paths):
        pieces = zip(*(_RANDOM.split(str(path)) for path in pair), strict=False)
        # The pieces alternate, and the odd ones are those that matched.
        if next((place for place, (a, b) in enumerate(pieces) if a != b), 0) % 2:
            return pair[1]
    return None


def expand(
    patterns: Sequence[str], choose: Callable[[list[Entry]], list[Entry]], kind: str
) -> list[Source]:
    """In the order given, and with part-2 before part-10. `choose` picks among an input's files."""
    if "" in patterns:  # as from an unset variable, which must not mean the working folder
        raise InputError("an input has an empty name")
    tree, paths = Tree(), [locate(pattern) for pattern in patterns]
    manifests, sources, seen = Manifests(tree), [], dict[object, Path]()
    in_parallel(tree.kind, paths, (path for path in paths if not is_local(path)))
    for pattern, path in zip(patterns, paths, strict=True):
        if len(paths) > 1 and is_bookkeeping(path.name):  # the shell has expanded a glob
            continue
        base, entries = _entries(tree, path, folders_only=pattern.endswith("/"))
        current = manifests.current(base, entries, alone=len(paths) == 1)
        chosen = choose(sorted(current, key=lambda entry: _natural(entry.path)))
        if not (chosen := _filled(chosen, seen)) and not any(entry.named for entry in entries):
            raise InputError(f"{path} holds no {kind} file")
        for store in (entry.path for entry in chosen if entry.kind == "folder"):
            _refuse_data_in(tree, store)
        for file in (entry.path for entry in chosen):
            sources.append(manifests.logged.get(file) or Source(file, _partitions(file, base)))
    if paths and not sources:
        raise InputError(f"{paths[0]} is not a {kind} file")
    return sources


def _entries(tree: Tree, path: Path, *, folders_only: bool) -> tuple[Path, list[Entry]]:
    """An input's files, after the folder that they are all under."""
    if (kind := tree.kind(path)) == "folder":
        return path, list(tree.search(path))
    if kind:
        return path.parent, [Entry(path, kind, named=True)]
    fixed = len(list(takewhile(lambda part: not WILDCARD.search(part), path.parts)))
    base, parts = path, path.parts[fixed:]
    for _ in parts:
        base = base.parent
    if not parts or is_web(path) or (is_local(base) and not base.is_dir()):
        raise InputError(f"{path}: no such file")
    if not (matches := tree.glob(base, parts)):
        raise InputError(f"{path}: no such file")
    folders = [match for match, kind in matches.items() if kind == "folder"]
    found = [entry for folder in folders for entry in tree.search(folder)]
    if not folders_only:
        found += [Entry(m, kind, matched=True) for m, kind in matches.items() if kind != "folder"]
    return base, list({str(entry.path): entry for entry in found}.values())


def _data_among(entries: list[Entry], also: tuple[str, ...] = ()) -> list[Entry]:
    def counts(entry: Entry) -> bool:
        path = entry.path
        if entry.named:  # its reader will say what is wrong with it
            return True
        known = entry.kind == "folder" or is_data(path)
        known = known or (path.name.lower().endswith(also) and not ABOUT.fullmatch(path.name))
        if not known and _is_not_rows(entry):
            return False
        if entry.kind == "file" and is_own(path):
            return False
        if not known and entry.kind == "file":
            raise InputError(
                f"{path} is not a {KINDS} file by its name; convert or rename it, "
                "or choose the files to read with a glob"
            )
        if entry.aside:
            raise InputError(
                f"{path} may be set aside, by the underscore in its name or its folder's; "
                "choose the files to read with a glob, or begin that name with a dot to hide it"
            )
        return True

    verdicts = in_parallel(counts, entries, _places(entries))
    return [entry for entry, verdict in zip(entries, verdicts, strict=True) if verdict]


def _refuse_data_in(tree: Tree, store: Path) -> None:
    for file in filter(is_data, tree.every_file(store)):
        if not file.name.startswith(".") and not is_own(file):
            raise InputError(f"{file} is inside the Zarr store {store}, but no part of it; move it")


def _is_not_rows(entry: Entry) -> bool:
    name = entry.path.name
    if entry.kind == "file" and not stamp(entry.path).size:  # a marker
        return True
    return bool(ABOUT.fullmatch(name) or _NOT_ROWS.fullmatch(name)) and not _TEXT_PART.match(name)


def _filled(entries: list[Entry], seen: dict[object, Path]) -> list[Entry]:
    """Those that hold anything. Each must be a real file, and not one of those `seen`."""

    def look(entry: Entry) -> tuple[object, bool]:
        if entry.kind not in ("file", "folder"):
            raise InputError(f"{entry.path} is a {entry.kind}, not a file")
        empty = entry.kind == "file" and not stamp(entry.path).size
        if empty and not _TEXT_PART.fullmatch(entry.path.name):
            raise InputError(f"{entry.path} is empty")
        return identity(entry.path), empty

    kept = []
    for entry, (own, empty) in zip(
        entries, in_parallel(look, entries, _places(entries)), strict=True
    ):
        if empty:
            continue
        if own in seen:
            other = "" if seen[own] == entry.path else f" (as {seen[own]} too)"
            raise InputError(f"{entry.path} is given twice{other}, so its rows would count twice")
        seen[own] = entry.path
        kept.append(entry)
    return kept


def _places(entries: list[Entry]) -> set[Path]:
    """Enough paths to tell whether the files are far. A broken link's folder is still there."""
    return {entry.path.parent for entry in entries[:1] + entries[-1:]}


def _natural(path: Path) -> list[str | int]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _partitions(file: Path, base: Path) -> dict[str, str | None]:
    """Hive's folders, named `column=value`: those under the input, and those that it ends in."""
    above = takewhile(lambda name: "=" in name, reversed(base.absolute().parts[1:]))
    names = [*reversed(list(above)), *file.parts[len(base.parts) : -1]]
    pairs = (name.partition("=") for name in names)
    return {
        unquote(key): None if value == _NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
