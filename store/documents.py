"""The documents in one file of a corpus: texts, conversations or words, and what goes with them."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.store.formats import open_table
from eigenstream.store.formats.base import Source
from eigenstream.store.labels import NO_CLASS
from eigenstream.store.text import MAX_RECORD, format_of, json_records, running_text, too_long

TABLES = (".parquet", ".arrow", ".feather")


@dataclass(frozen=True)
class Chat:
    """A conversation, as a chat template takes it."""

    messages: list[dict[str, Any]]
    tools: Any = None


@dataclass(frozen=True)
class Labelling:
    """The fields that hold each record's label and its weight."""

    label_field: str
    weight_field: str | None = None


@dataclass(frozen=True)
class Document:
    """What a model reads at once. `where` names its file and its place there."""

    where: str
    content: str | Chat | list[str]  # only a labelled document may be a list of words
    target: str | None = None
    label: Any = None  # as it was saved
    weight: Any = 1.0

    @property
    def by_word(self) -> bool:
        """Whether each of its words has a label."""
        return isinstance(self.content, list) and isinstance(self.label, list)


@dataclass
class Blanks:
    """How many records had no text, and where the first was."""

    count: int = 0
    first: str = ""


def documents(
    path: Path,
    field: str,
    target_field: str | None = None,
    labelling: Labelling | None = None,
    blanks: Blanks | None = None,
) -> Iterator[Document]:
    """A record whose text or target is null or blank is no document, and is counted in `blanks`."""
    # Under the default field, a record with no text may be a conversation.
    fields = [field, "messages"] if field == "text" else [field]
    others = [name for name in (target_field, *(astuple(labelling) if labelling else ())) if name]
    if path.suffix.lower() in TABLES:
        from eigenstream.store.tables import table_records

        records = table_records(path, [*fields, *others, "tools"])
    elif "json" in format_of(path):
        records = json_records(path)
    elif others:
        raise InputError(f"{path} is plain text, so it has no field {others[0]!r}")
    else:
        records = ((str(path), text) for text in running_text(path))
    coded = bool(labelling and class_names(path, labelling.label_field))
    for where, value in records:
        record = value if isinstance(value, dict) else {field: value}
        if not any(name in record for name in fields):
            raise InputError(f"{where} has no text under {field!r}; pass --field")
        if target_field and target_field not in record:
            raise InputError(f"{where} has no target under {target_field!r}")
        name = next((name for name in fields if record.get(name) is not None), field)
        content = _content(where, record, name, words=labelling is not None)
        target = _text(where, record, target_field) if target_field else None
        if content and (target or not target_field):
            labelled = _labelled(where, record, labelling, coded=coded) if labelling else {}
            yield Document(where, content, target, **labelled)
        elif blanks is not None:
            blanks.count, blanks.first = blanks.count + 1, blanks.first or where


def class_names(path: Path, field: str) -> tuple[str, ...]:
    """The name of each code in this field, where a table gives them."""
    return open_table(Source(path)).class_names(field) if path.suffix.lower() in TABLES else ()


def check_text(where: str, text: str) -> None:
    if len(text) > MAX_RECORD:
        raise too_long(where)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where} holds half of a surrogate pair, which is no text") from error


def _content(
    where: str, record: dict[str, Any], name: str, *, words: bool
) -> str | Chat | list[str] | None:
    if not isinstance(items := record.get(name), list):
        return _text(where, record, name)
    if not words or any(isinstance(item, dict) for item in items):
        return _chat(where, record, name)
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{where}: each word under {name!r} must be text")
    return items


def _labelled(
    where: str, record: dict[str, Any], labelling: Labelling, *, coded: bool
) -> dict[str, Any]:
    if coded and record.get(labelling.label_field) == NO_CLASS:
        raise InputError(f"{where} has no label, as its ClassLabel is -1; filter such records out")
    named = {"label": labelling.label_field, "weight": labelling.weight_field}
    for noun, name in named.items():
        if name is not None and record.get(name) is None:
            hint = "" if name in record else f"; see --{noun}-field"
            raise InputError(f"{where} has no {noun} under {name!r}{hint}")
    return {noun: record[name] for noun, name in named.items() if name is not None}


def _text(where: str, record: dict[str, Any], name: str) -> str | None:
    if (text := record.get(name)) is None:
        return None
    if not isinstance(text, str):
        raise InputError(f"{where} has no text under {name!r}, but {type(text).__name__}")
    return text if text.strip() else None


def _chat(where: str, record: dict[str, Any], name: str) -> Chat | None:
    for message in (messages := record[name]):
        match message:
            case {"role": str(), "content": str()} | {"role": str(), "tool_calls": [_, *_]}:
                continue
        raise InputError(f"{where}: each message under {name!r} needs a role and a text content")
    return Chat(messages, record.get("tools") or None) if messages else None
