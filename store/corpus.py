"""Which files are a corpus, and which only describe it."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.store.documents import TABLES
from eigenstream.store.files import ABOUT, expand
from eigenstream.store.formats import is_own
from eigenstream.store.text import CODECS, format_of
from eigenstream.store.tree import Entry

log = logging.getLogger("eigenstream")

_KINDS = "text, JSON, Parquet or Arrow"
_PROSE = (".txt", ".md")
_TEXT = (*_PROSE, ".jsonl", ".ndjson", ".json")
# Likely to be the corpus itself, so that to go on without them would fit the wrong thing.
_STRUCTURED = (".csv", ".tsv", ".xml", ".jl", ".pq", ".parq", ".avro", ".orc")
_UNREAD = (*CODECS, *_STRUCTURED, ".zip", ".tar", ".tgz", ".7z", ".lz4")
_SHARD = re.compile(r"part-(\w-)?\d+|\d+_\d+|.*-\d+-of-\d+")  # as Hadoop, Hive and Beam name them


def find_corpus(patterns: Sequence[str]) -> list[Path]:
    """The files that these names, folders and globs stand for. A named file is never left out."""
    files = [source.path for source in expand(patterns, _corpus_among, _KINDS)]
    if unread := next((file for file in files if format_of(file) in _STRUCTURED), None):
        raise InputError(f"{unread} is not {_KINDS} by its name; convert it, or rename it")
    return files


def _corpus_among(entries: list[Entry]) -> list[Entry]:
    if any(entry.named for entry in entries):
        return entries
    aside = [str(entry.path) for entry in entries if entry.aside and _is_known(entry.path)]
    if aside:
        log.warning("not reading %s: set aside by an underscore", listed(aside))
    entries = [e for e in entries if not (e.aside or _is_own(e))]
    # Among other prose a README is prose too.
    if any(_is_known(e.path) and e.path.suffix.lower() not in _PROSE for e in entries):
        entries = [entry for entry in entries if not ABOUT.fullmatch(entry.path.name)]
    read = [entry for entry in entries if entry.matched or _is_known(entry.path)]
    others = [entry for entry in entries if not (entry.matched or _is_known(entry.path))]
    if unread := next((entry.path for entry in others if _may_be_corpus(entry)), None):
        raise InputError(
            f"{unread} is not {_KINDS}; convert it, or choose the corpus's files with a glob"
        )
    if others and read:
        log.warning("not reading %s: not %s", listed([str(e.path) for e in others]), _KINDS)
    return read


def _is_known(file: Path) -> bool:
    return format_of(file) in _TEXT or file.suffix.lower() in TABLES


def _is_own(entry: Entry) -> bool:
    return entry.kind == "file" and not _is_known(entry.path) and is_own(entry.path)


def _may_be_corpus(entry: Entry) -> bool:
    """A broken link may have led to a folder of it."""
    shard = _SHARD.fullmatch(entry.path.name)
    return bool(shard) or entry.path.suffix.lower() in _UNREAD or entry.kind == "broken link"
