"""The rows, targets and weights that the flags of `fit-head` and `evaluate` name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.launch.console import counted
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.store.dataset import Dataset
from eigenstream.store.files import find_sources
from eigenstream.store.formats.base import Source
from eigenstream.store.identity import Fingerprint, fingerprint
from eigenstream.store.targets.columns import Request
from eigenstream.store.targets.ids import refuse_other_order
from eigenstream.store.targets.pairing import Paired, Rows
from eigenstream.store.targets.survey import Reading, RowTargets, read_targets


class LabelledRows:
    """The files are found at once, and the targets are read when they are asked for."""

    def __init__(self, patterns: Sequence[str], reading: RowFlags, flags: TargetFlags) -> None:
        self._reading, self._flags = reading, flags
        self._names, self._ids = tuple(flags.target_column or ()), tuple(flags.id_column or ())
        self._weight_names = () if flags.weight_column is None else (flags.weight_column,)
        if not (flags.targets or self._names):
            raise InputError("give the rows' targets with --targets, or with --target-column")
        if len(self._ids) > 2:
            raise InputError(
                "--id-column takes one column: the rows' name for it, then the targets'"
            )
        if len(set(self._names)) < len(self._names):
            raise InputError("--target-column names a column twice")
        self._targets, self._weights = _found(flags.targets), _found(flags.sample_weight)
        others = [source.path for source in (*self._targets, *self._weights)]
        selection = reading.selection(*self._names, *self._weight_names, *self._ids[:1])
        self.dataset = Dataset.open(patterns, selection, without=others)
        self.paths: list[Path] = [*self.dataset.paths, *others]
        self._rows = Rows(self.dataset, _one_by_one(patterns, self.dataset.sources), self._ids)

    def fingerprint(self, *details: object) -> Fingerprint:
        """A rerun finds its checkpoints by this, so a newer flag is in it only if it is given."""
        flags, names = self._flags, self._names
        weighing = [(len(self._weights), flags.weight_column)] if self._weighted else []
        newer = {"id": self._ids, "keep": flags.keep_label, "skip": self._reading.skip_missing}
        given = [(name, value) for name, value in newer.items() if value]
        column = names if len(names) > 1 else next(iter(names), None)
        return fingerprint(self.paths, self._reading.column, column, *details, *weighing, *given)

    def read(self, reading: Reading, order: Sequence[object] = ()) -> tuple[RowTargets, str]:
        """The targets, and where they came from. Columns that `order` names come in its order."""
        kept = frozenset(map(str, [*(self._flags.keep_label or ()), *reading.known]))
        request = Request(
            "target",
            self._targets,
            self._names,
            others=(*self._weight_names, *self._ids),
            several=reading.task == "multi-label",
            in_order=_one_by_one(self._flags.targets, self._targets),
            kept=kept,
        )
        targets = self._rows.paired(request)
        if order and targets.names != tuple(order) and set(targets.names) == set(order):
            targets = self._rows.paired(replace(request, names=tuple(map(str, order))))
        weights = self._paired_weights(request, targets.names) if self._weighted else None
        if weights and weights.tables and targets.tables and self._weights:
            refuse_other_order(targets.tables, weights.tables, (*targets.names, *weights.names))
        reading = replace(reading, kept=kept, skip_missing=self._reading.skip_missing)
        found = read_targets(targets, weights, reading)
        noun = "label" if found.labels or request.several else "target"
        note = f"{noun}s from {targets}" + (f", weights from {weights}" if weights else "")
        if found.missing:
            lacking = f"{noun} or weight" if weights else noun
            note += f"; skipped {counted(found.missing, 'row')} with no {lacking}"
        return found, note

    @property
    def _weighted(self) -> bool:
        return bool(self._weights or self._weight_names)

    def _paired_weights(self, targets: Request, taken: Sequence[str]) -> Paired:
        """With no file of their own, they are beside the rows, or else beside the targets."""
        sources, in_order = self._weights, _one_by_one(self._flags.sample_weight, self._weights)
        if not sources and not all(map(self._rows.has, self._weight_names)):
            sources, in_order = list(targets.sources), targets.in_order
        others = (*taken, *self._ids)
        return self._rows.paired(
            Request("weight", sources, self._weight_names, others, in_order=in_order)
        )


def _found(patterns: Sequence[str] | None) -> list[Source]:
    return find_sources(patterns, also=(".txt",)) if patterns else []


def _one_by_one(patterns: Sequence[str] | None, sources: Sequence[Source]) -> bool:
    """Whether the user chose these files' order, and no folder or glob did."""
    return len(patterns or ()) >= len(sources)
