"""The documents in one file of a corpus: texts or conversations, with their targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.store.text import MAX_RECORD, format_of, json_records, running_text, too_long

TABLES = (".parquet", ".arrow", ".feather")


@dataclass(frozen=True)
class Chat:
    """A conversation, as a chat template takes it."""

    messages: list[dict[str, Any]]
    tools: Any = None


@dataclass(frozen=True)
class Document:
    """What a model reads at once. `where` names its file and its place there."""

    where: str
    content: str | Chat
    target: str | None = None


def documents(path: Path, field: str, target_field: str | None = None) -> Iterator[Document]:
    """A record whose text or target is null or blank is no document."""
    # Under the default field, a record with no text may be a conversation.
    fields = [field, "messages"] if field == "text" else [field]
    if path.suffix.lower() in TABLES:
        from eigenstream.store.tables import table_records

        records = table_records(path, [*fields, target_field or field, "tools"])
    elif "json" in format_of(path):
        records = json_records(path)
    elif target_field:
        raise InputError(f"{path} is plain text, so it has no field {target_field!r}")
    else:
        records = ((str(path), text) for text in running_text(path))
    for where, value in records:
        record = value if isinstance(value, dict) else {field: value}
        if not any(name in record for name in fields):
            raise InputError(f"{where} has no text under {field!r}; pass --field")
        if target_field and target_field not in record:
            raise InputError(f"{where} has no target under {target_field!r}")
        name = next((name for name in fields if record.get(name) is not None), field)
        content = (_chat if isinstance(record.get(name), list) else _text)(where, record, name)
        target = _text(where, record, target_field) if target_field else None
        if content and (target or not target_field):
            yield Document(where, content, target)


def check_text(where: str, text: str) -> None:
    if len(text) > MAX_RECORD:
        raise too_long(where)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where} holds half of a surrogate pair, which is no text") from error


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
