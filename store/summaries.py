"""Summary files: what a fit knew of its rows, in a form that merges. See docs/merging.md."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from eigenstream.core.merging import Part, unlike_names
from eigenstream.core.subspace.result import Subspace
from eigenstream.store.atomic import Revision, replacing
from eigenstream.store.locations import read_whole, reading
from eigenstream.store.provenance import Moments, Provenance
from eigenstream.store.result_files import SUMMARY_KEY, checksum, safetensors_header
from eigenstream.store.results import ROWS_STREAM, Result
from eigenstream.store.states import read_state, write_state
from eigenstream.store.vocabulary import Vocabulary, doubt_between, spelled_alike

FORMAT = 1
_NAMED = {"columns": "their columns", "targets": "their targets", "names": "their labels' names"}


@dataclass(frozen=True)
class FitSummary:
    """Each stream's statistics, with all else that its result needs."""

    parts: Mapping[str, Part]
    provenance: Provenance
    layers: Mapping[str, Any] = field(default_factory=dict)
    bases: Mapping[str, Subspace] = field(default_factory=dict)  # in front of heads
    names: tuple[Label, ...] = ()  # of a multi-label head's flags
    columns: tuple[str, ...] = ()  # of the features, where a table names them
    targets: tuple[str, ...] = ()  # of a regressor's outputs or of class codes, likewise
    source: Mapping[str, str] = field(default_factory=dict)  # what made a model's rows, by name
    vectors: str = ""  # the name of the column or array that held the rows
    fits: int = 1  # that were merged into it

    @property
    def estimated(self) -> bool:
        return any(part.estimated for part in self.parts.values())

    @property
    def count(self) -> int:
        return max(part.summary.count for part in self.parts.values())

    def like(self, other: FitSummary) -> FitSummary:
        """With its columns and targets in the other's order."""
        part = self.parts.get(ROWS_STREAM)  # only rows from files have named columns
        if part is None:
            return self
        width, outputs = part.settings.width, getattr(part.settings, "outputs", 0)
        key = "names" if outputs and part.settings.multilabel else "targets"
        own, theirs = getattr(self, key), getattr(other, key)
        # Behind a basis, the columns are not the statistics'.
        columns = [] if self.bases else _places(self.columns, other.columns)
        targets = _places(own, theirs) if outputs else []
        if not (columns or targets):
            return self
        order = [*(columns or range(width)), *(width + place for place in targets)]
        names: dict[str, Any] = {key: theirs} if targets else {}
        names |= {"columns": other.columns} if columns else {}
        return replace(self, parts={ROWS_STREAM: part.reordered(order)}, **names)

    def difference(self, other: FitSummary) -> str:
        """Words for what keeps the two from being merged, if anything does."""
        if self.parts.keys() != other.parts.keys() or self.layers != other.layers:
            return "their layers, or in which of those layers' rows count"
        found = [part.difference(other.parts[name]) for name, part in self.parts.items()]
        for key, words in _NAMED.items():
            if how := unlike_names(getattr(self, key), getattr(other, key)):
                found.append(f"{words}: {how}; rename them in one's files, and fit it again")
        return next(filter(None, found), "")

    def doubt(self, other: FitSummary) -> str:
        """Words for a difference that is most likely a mistake, but may be meant."""
        if odd := [key for key, value in self.source.items() if other.source.get(key) != value]:
            return odd[0]
        words = doubt_between(self._labels, other._labels)
        return words and f"how they spell their labels: {words}"

    def joined(self, other: FitSummary) -> FitSummary:
        parts = {name: part.joined(other.parts[name]) for name, part in self.parts.items()}
        named = {key: getattr(self, key) or getattr(other, key) for key in (*_NAMED, "vectors")}
        provenance, fits = self.provenance + other.provenance, self.fits + other.fits
        return replace(self, parts=parts, provenance=provenance, fits=fits, **named)

    @property
    def _labels(self) -> list[Label]:
        return list(dict.fromkeys(label for part in self.parts.values() for label in part.labels))

    def _respelled(self, given: Vocabulary) -> FitSummary:
        if len(set(given.labels)) < len(given.labels):
            raise InputError(
                f"{given.source} has two classes that would become one; spell each one way in its "
                "files, and fit it again"
            )
        spelling = dict(zip(self._labels, given.labels, strict=True))
        return replace(self.with_parts(lambda part: part.respelled(spelling)), targets=given.names)

    def with_parts(self, change: Callable[[Part], Part]) -> FitSummary:
        return replace(self, parts={name: change(part) for name, part in self.parts.items()})

    def result(self) -> Result:
        solvers = {name: part.solver(name) for name, part in self.parts.items()}
        result = completed(Result.solved(solvers, self.layers), self.bases, self.names)
        return result.named(self.columns, self.targets, self.vectors)

    def save(self, path: Path, before: Revision | None) -> None:
        """`before` is what was there when it was judged safe to replace."""
        data = self.to_bytes()
        with replacing(path, revision=before) as file:
            file.write(data)

    def to_bytes(self) -> bytes:
        """It holds no rows, even if the statistics do."""
        parts = {name: part.compact().without_rows() for name, part in self.parts.items()}
        streams = {n: (p.settings, self.layers.get(n), p.statistics) for n, p in parts.items()}
        bases = bytearray(Result(self.bases).to_bytes())
        moments = [fit.numbers() for fit in self.provenance.fits]
        stored = {
            "format": FORMAT,
            "state": write_state(0, None, streams),
            "crowding": {n: part.statistics.crowding for n, part in parts.items() if part.is_head},
            "marks": torch.tensor(sorted(self.provenance.marks), dtype=torch.long, device="cpu"),
            "moments": torch.tensor(moments, dtype=torch.float64, device="cpu"),
            "fits": self.fits,
            "bases": torch.frombuffer(bases, dtype=torch.uint8),
            "source": dict(self.source),
            **({"vectors": self.vectors} if self.vectors else {}),
            **{key: getattr(self, key) for key in _NAMED},
        }
        tensors: dict[str, Tensor] = {}
        contents = json.dumps(_packed(stored, "", tensors))
        return safetensors.torch.save(
            tensors, {SUMMARY_KEY: contents, "sha256": checksum(contents, tensors)}
        )

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the summary") -> FitSummary:
        try:
            tensors = safetensors.torch.load(data)
            metadata = safetensors_header(data)["__metadata__"]
            contents, expected = metadata.get(SUMMARY_KEY), metadata["sha256"]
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
        fits = tuple(map(Moments.of_numbers, stored["moments"].tolist()))
        bases = Result.from_bytes(stored["bases"].numpy().tobytes(), name)
        return cls(
            parts,
            Provenance(frozenset(stored["marks"].tolist()), fits),
            layers,
            {stream: bases.subspace(stream) for stream in bases},
            vectors=stored.get("vectors", ""),
            **{key: stored[key] for key in (*_NAMED, "source", "fits")},
        )


def with_labels_alike(given: Sequence[tuple[object, FitSummary]]) -> list[FitSummary]:
    """Summaries, each after its name, with their classes as one fit would spell them."""
    if not all(each._labels for _, each in given):
        return [each for _, each in given]
    alike = spelled_alike([Vocabulary(name, each._labels, each.targets) for name, each in given])
    return [each._respelled(own) for (_, each), own in zip(given, alike, strict=True)]


def of_fit(
    parts: Mapping[str, Part], layers: Mapping[str, Any], marks: Iterable[int]
) -> FitSummary:
    """Of one fit, which read the files with these marks."""
    provenance = Provenance(frozenset(marks)).including([*parts.values()][-1])
    return FitSummary(parts, provenance, layers)


def completed(result: Result, bases: Mapping[str, Subspace], names: tuple[Label, ...]) -> Result:
    """With what no solver sees: the subspace in front of each head, and its flags' names."""
    streams = dict(result)
    for stream, head in result.items():
        if isinstance(head, Head):
            labels = names if head.multilabel and names else head.labels
            streams[stream] = replace(head, subspace=bases.get(stream), labels=labels)
    return Result(streams, result.layers, result.lacking, result.idle)


def load_summary(path: Path) -> FitSummary:
    with reading(path) as file:  # before all of some large file of rows is read
        if b'"__metadata__"' not in file.read(256):
            raise DamagedError(f"{path} is damaged, or is not an eigenstream summary")
    return FitSummary.from_bytes(read_whole(path), str(path))


def is_summary(path: Path) -> bool:
    """By the start of its header, where the metadata are. So a damaged one may be too."""
    with reading(path) as file:
        return f'"{SUMMARY_KEY}"'.encode() in file.read(256)


def _places(own: Sequence[Label], wanted: Sequence[Label]) -> list[int]:
    """Where each of the wanted names is, if they are the same names in another order."""
    places = {name: place for place, name in enumerate(own)}
    shuffled = own != wanted and len(places) == len(own) == len(wanted)
    return [places[name] for name in wanted] if shuffled and places.keys() == set(wanted) else []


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
