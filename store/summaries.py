"""Summary files: what a fit knew of its rows, in a form that merges. See docs/merging.md."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from eigenstream.core.errors import DamagedError, InputError
from eigenstream.core.heads.result import Head
from eigenstream.core.heads.targets import Label
from eigenstream.core.merging import Part
from eigenstream.core.subspace.result import Subspace
from eigenstream.store.arrays import safetensors_header
from eigenstream.store.atomic import replacing
from eigenstream.store.locations import read_whole, reading
from eigenstream.store.provenance import Moments, Provenance
from eigenstream.store.results import Result, checksum
from eigenstream.store.states import read_state, write_state

FORMAT = 1
_KEY = "eigenstream-summary"


@dataclass(frozen=True)
class FitSummary:
    """Each stream's statistics, with all else that its result needs."""

    parts: Mapping[str, Part]
    provenance: Provenance
    layers: Mapping[str, Any] = field(default_factory=dict)
    bases: Mapping[str, Subspace] = field(default_factory=dict)  # in front of heads
    names: tuple[Label, ...] = ()  # of a multi-label head's flags
    model: str = ""  # tells the model whose layers these are
    fits: int = 1  # that were merged into it

    @property
    def estimated(self) -> bool:
        return any(part.estimated for part in self.parts.values())

    @property
    def count(self) -> int:
        return max(part.summary.count for part in self.parts.values())

    def difference(self, other: FitSummary) -> str:
        """Words for what keeps the two from being merged, if anything does."""
        if self.model != other.model:
            return "the model that made their rows"
        if self.parts.keys() != other.parts.keys() or self.layers != other.layers:
            return "their layers, or in which of those layers' rows count"
        found = (part.difference(other.parts[name]) for name, part in self.parts.items())
        return next(filter(None, found), "" if self.names == other.names else "their labels' names")

    def joined(self, other: FitSummary) -> FitSummary:
        parts = {name: part.joined(other.parts[name]) for name, part in self.parts.items()}
        provenance = self.provenance + other.provenance
        return replace(self, parts=parts, provenance=provenance, fits=self.fits + other.fits)

    def with_parts(self, change: Callable[[Part], Part]) -> FitSummary:
        return replace(self, parts={name: change(part) for name, part in self.parts.items()})

    def result(self) -> Result:
        solvers = {name: part.solver(name) for name, part in self.parts.items()}
        return completed(Result.solved(solvers, self.layers), self.bases, self.names)

    def save(self, path: Path) -> None:
        data = self.to_bytes()
        with replacing(path) as file:
            file.write(data)

    def to_bytes(self) -> bytes:
        """It holds no rows, even if the statistics do."""
        parts = {name: part.compact().without_rows() for name, part in self.parts.items()}
        streams = {n: (p.settings, self.layers.get(n), p.statistics) for n, p in parts.items()}
        bases = bytearray(Result(self.bases).to_bytes())
        stored = {
            "format": FORMAT,
            "state": write_state(0, None, streams),
            "crowding": {n: part.statistics.crowding for n, part in parts.items() if part.is_head},
            "marks": torch.tensor(self.provenance.marks, dtype=torch.long, device="cpu"),
            "moments": [(fit.count, fit.variance, fit.probes) for fit in self.provenance.fits],
            "fits": self.fits,
            "bases": torch.frombuffer(bases, dtype=torch.uint8),
            "names": self.names,
            "model": self.model,
        }
        tensors: dict[str, Tensor] = {}
        contents = json.dumps(_packed(stored, "", tensors))
        return safetensors.torch.save(
            tensors, {_KEY: contents, "sha256": checksum(contents, tensors)}
        )

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the summary") -> FitSummary:
        try:
            tensors = safetensors.torch.load(data)
            metadata = safetensors_header(data)["__metadata__"]
            contents, expected = metadata.get(_KEY), metadata["sha256"]
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise DamagedError(f"{name} is damaged, or is not an eigenstream summary") from error
        if "eigenstream" in metadata:
            raise InputError(f"{name} is a result, which cannot be merged; fit with --summary FILE")
        if contents is None or expected != checksum(contents, tensors):
            raise DamagedError(f"{name} is damaged: its checksum does not match")
        if (version := (found := json.loads(contents))["format"]) > FORMAT:
            raise InputError(f"{name} has format {version}, which needs a newer eigenstream")
        stored, parts, layers = _unpacked(found, tensors), {}, dict[str, Any]()
        for stream, (settings, layer, kept) in read_state(stored["state"])[2].items():
            if stream in stored["crowding"]:
                kept = replace(kept, crowding=stored["crowding"][stream])
            parts[stream] = Part(settings, kept)
            layers |= {stream: layer} if layer else {}
        fits = tuple(Moments(*fit) for fit in stored["moments"])
        bases = Result.from_bytes(stored["bases"].numpy().tobytes(), name)
        return cls(
            parts,
            Provenance(tuple(stored["marks"].tolist()), fits),
            layers,
            {stream: bases.subspace(stream) for stream in bases},
            stored["names"],
            stored["model"],
            stored["fits"],
        )


def of_fit(
    parts: Mapping[str, Part], layers: Mapping[str, Any], marks: Iterable[int]
) -> FitSummary:
    """Of one fit, which read the files with these marks."""
    last = [*parts.values()][-1]
    provenance = Provenance(tuple(marks)).including(last.summary, last.settings.width)
    return FitSummary(parts, provenance, layers)


def completed(result: Result, bases: Mapping[str, Subspace], names: tuple[Label, ...]) -> Result:
    """With what no solver sees: the subspace in front of each head, and its flags' names."""
    streams = {
        stream: replace(found, subspace=bases.get(stream), labels=names or found.labels)
        if isinstance(found, Head)
        else found
        for stream, found in result.items()
    }
    return Result(streams, result.layers, result.lacking, result.idle)


def load_summary(path: Path) -> FitSummary:
    with reading(path) as file:  # before all of some large file of rows is read
        if b'"__metadata__"' not in file.read(256):
            raise DamagedError(f"{path} is damaged, or is not an eigenstream summary")
    return FitSummary.from_bytes(read_whole(path), str(path))


def is_summary(path: Path) -> bool:
    """By the start of its header, where the metadata are. So a damaged one may be too."""
    with reading(path) as file:
        return f'"{_KEY}"'.encode() in file.read(256)


def _packed(value: Any, place: str, tensors: dict[str, Tensor]) -> Any:
    """As JSON, with each tensor's name in its place. A covariance is stored as one triangle."""
    if isinstance(value, Tensor):
        tensors[place] = value.clone(memory_format=torch.contiguous_format)
        return {"$tensor": place}
    if isinstance(value, dict):
        if value.get("dense") is True:
            value = value | {"matrix": value["matrix"][_lower(len(value["mean"]))]}
        return {key: _packed(each, f"{place}/{key}", tensors) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_packed(each, f"{place}/{index}", tensors) for index, each in enumerate(value)]
    return value


def _unpacked(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return tuple(_unpacked(each, tensors) for each in value)
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return tensors[value["$tensor"]]
    found = {key: _unpacked(each, tensors) for key, each in value.items()}
    if found.get("dense") is True:
        lower = _lower(len(found["mean"]))
        matrix = found["matrix"].new_zeros(lower.shape).masked_scatter_(lower, found["matrix"])
        found["matrix"] = matrix.where(lower, matrix.T)
    return found


def _lower(width: int) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool, device="cpu").tril_()
