"""Result files: safetensors, with a format version and a checksum. See docs/protocol.md.

This needs no torch, whose import would take `export` half as long as a large job's solve.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from eigenstream.core.checks import listed
from eigenstream.core.errors import DamagedError, InputError
from eigenstream.store.locations import reading

FORMAT = 4
KEY = "eigenstream"  # in the metadata
SUMMARY_KEY = "eigenstream-summary"  # in the metadata of a summary, which is no result
# A head's values from format 3 on.
LATER_HEAD_VALUES = (
    *("standardised", "multilabel", "validation_score", "majority_share"),
    *("logit_scale", "shortfall"),
)
_THIN = 2  # rows for each component, below which a subspace is little more than its rows


@dataclass(frozen=True)
class ResultFile:
    """A `Result` as it is stored: each stream's plain values, and its tensors as STREAM/FIELD.

    The tensors are NumPy's, unless `safetensors.torch` is the `library` that reads and writes them.
    """

    streams: Mapping[str, dict[str, Any]]
    tensors: Mapping[str, Any]
    layers: Mapping[str, Any] = field(default_factory=dict)
    lacking: str = ""
    idle: Sequence[str] = ()
    columns: Sequence[str] = ()
    targets: Sequence[str] = ()
    vectors: str = ""

    @property
    def notice(self) -> str:
        """As `Result.notice`."""
        thin = [
            name
            for name, entry in self.streams.items()
            if name in self.layers and entry["kind"] == "subspace"
            if is_thin(entry["count"], self.tensors[f"{name}/components"])
        ]
        return notice_of(self.idle, thin)

    def to_bytes(self, library: ModuleType = safetensors.numpy) -> bytes:
        fields: dict[str, Any] = {"format": 1, "streams": self.streams, "layers": self.layers}
        fields["lacking"] = self.lacking
        # What format 1 can hold stays in it, so that older workers can read a server's results.
        if self.columns or self.targets or self.vectors:
            names = {"columns": self.columns, "targets": self.targets, "vectors": self.vectors}
            fields |= {"format": FORMAT, "idle": self.idle, **names}
        elif any(map(_needs_format_3, self.streams.values())):
            fields |= {"format": 3, "idle": self.idle}
        elif self.idle or any("rows" in layer for layer in self.layers.values()):
            fields |= {"format": 2, "idle": self.idle}
        contents = json.dumps(fields)
        metadata = {KEY: contents, "sha256": checksum(contents, self.tensors)}
        data: bytes = library.save(self.tensors, metadata)
        return data

    @classmethod
    def from_bytes(
        cls, data: bytes, name: str = "the result", library: ModuleType = safetensors.numpy
    ) -> ResultFile:
        summary = False
        try:
            tensors = library.load(data)
            metadata = safetensors_header(data)["__metadata__"]
            summary = SUMMARY_KEY in metadata
            contents, expected = metadata[KEY], metadata["sha256"]
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            if summary:
                remedy = "make one from it with eigenstream merge"
                raise InputError(f"{name} is a summary, not a result; {remedy}") from None
            raise DamagedError(f"{name} is damaged, or is not an eigenstream result") from error
        if expected != checksum(contents, tensors):
            raise DamagedError(f"{name} is damaged: its checksum does not match")
        found = json.loads(contents)
        if (version := found.pop("format")) > FORMAT:
            raise InputError(f"{name} has format {version}, which needs a newer eigenstream")
        return cls(tensors=tensors, **found)


def is_result(path: Path) -> bool:
    """By the start of its header, where the metadata are. So a damaged one may be too."""
    with reading(path) as file:
        start = file.read(256)
    return start[8:].startswith(b'{"__metadata__"') and f'"{KEY}":'.encode() in start


def is_thin(count: int, components: Sized) -> bool:
    return count < _THIN * len(components)


def notice_of(idle: Sequence[str], thin: Sequence[str]) -> str:
    parts = ("no rows reached", idle), ("too few rows for the rank reached", thin)
    return "; ".join(f"{words} {listed(names)}" for words, names in parts if names)


def safetensors_header(start: bytes) -> dict[str, Any]:
    """The JSON header of a safetensors file that begins with these bytes."""
    header: dict[str, Any] = json.loads(start[8 : 8 + int.from_bytes(start[:8], "little")])
    return header


def checksum(contents: str, tensors: Mapping[str, Any]) -> str:
    """The same for NumPy's arrays as for torch's tensors."""
    digest = hashlib.sha256(contents.encode())
    for name, tensor in sorted(tensors.items()):
        kind = "torch." + str(tensor.dtype).removeprefix("torch.")
        digest.update(json.dumps([name, kind, tensor.shape]).encode())
        if isinstance(tensor, np.ndarray):
            digest.update(tensor.reshape(-1).data)
        else:
            import torch

            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _needs_format_3(entry: dict[str, Any]) -> bool:
    later = not entry.keys().isdisjoint(LATER_HEAD_VALUES)
    return later or isinstance(entry.get("ridge"), tuple | list)
