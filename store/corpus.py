"""Which files are a corpus, and which only describe it."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.store.documents import TABLES
from eigenstream.store.files import expand
from eigenstream.store.text import CODECS, format_of

log = logging.getLogger("eigenstream")

_KINDS = "text, JSON, Parquet or Arrow"
_PROSE = (".txt", ".md")
_TEXT = (*_PROSE, ".jsonl", ".ndjson", ".json")
# Likely to be the corpus itself, so that to go on without them would fit the wrong thing.
_STRUCTURED = (".csv", ".tsv", ".xml", ".jl", ".pq", ".avro", ".orc")
_UNREAD = (*CODECS, *_STRUCTURED, ".zip", ".tar", ".tgz", ".7z", ".lz4")
_ABOUT = re.compile(r"(?i)(readme|licen[cs]e|notice|citation|changelog)(([._-].*)?\.(md|txt))?")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def find_corpus(patterns: Sequence[str]) -> list[Path]:
    """The files that these names, folders and globs stand for. A named file is never left out."""
    files = expand(patterns, _corpus_among, _KINDS)
    if unread := next((file for file in files if format_of(file) in _STRUCTURED), None):
        raise InputError(f"{unread} is not {_KINDS} by its name; convert it, or rename it")
    return files


def _corpus_among(files: list[Path]) -> list[Path]:
    saved = {file.parent for file in files if file.name == "state.json" and _is_saved_state(file)}
    files = [file for file in files if not _is_bookkeeping(file, saved)]
    read = {file for file in files if format_of(file) in _TEXT or file.suffix.lower() in TABLES}
    if any(file.suffix.lower() not in _PROSE for file in read):  # or else a README is prose too
        files = [file for file in files if not _ABOUT.fullmatch(file.name)]
    others = sorted(set(files) - read)
    if unread := next((file for file in others if file.suffix.lower() in _UNREAD), None):
        raise InputError(
            f"{unread} is not {_KINDS}; convert it, or choose the corpus's files with a glob"
        )
    if others and read:
        log.warning("not reading %s: not %s", listed([str(file) for file in others]), _KINDS)
    return [file for file in files if file in read]


def _is_bookkeeping(file: Path, saved: set[Path]) -> bool:
    """Beside a saved dataset's shards lie its state, and the caches of any later `map`."""
    own = file.name == "state.json" or file.match("cache-*.arrow")
    return file.name in _METADATA or (own and file.parent in saved)


def _is_saved_state(file: Path) -> bool:
    """Whether `save_to_disk` wrote it. The shards that it lists must all be there."""
    try:
        listed = json.loads(file.read_bytes())["_data_files"]
        shards = [file.with_name(entry["filename"]) for entry in listed]
    except (ValueError, KeyError, TypeError):
        return False
    if lost := next((shard for shard in shards if not shard.exists()), None):
        raise InputError(f"{lost} is missing from its saved dataset")
    return True
