"""The rows, targets and weights that the flags of `fit-head` and `evaluate` name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.core.merging import unlike_names
from eigenstream.launch.console import counted
from eigenstream.launch.row_flags import RowFlags
from eigenstream.launch.target_flags import TargetFlags
from eigenstream.store.dataset import Dataset
from eigenstream.store.files import find_sources
from eigenstream.store.formats import dimensions
from eigenstream.store.formats.base import Source
from eigenstream.store.identity import Fingerprint, fingerprint
from eigenstream.store.results import Result
from eigenstream.store.targets.columns import Request
from eigenstream.store.targets.order import refuse_other_order
from eigenstream.store.targets.pairing import Paired, Rows
from eigenstream.store.targets.survey import Reading, RowTargets, read_targets


class LabelledRows:
    """The files are found at once, and the targets are read when they are asked for."""

    def __init__(
        self,
        patterns: Sequence[str],
        reading: RowFlags,
        flags: TargetFlags,
        fitted: Result | None = None,
    ) -> None:
        """`fitted` is the head or the basis that takes the rows."""
        self._reading, self._flags, self._names = reading, flags, tuple(flags.target_column or ())
        ids = [_id_names(flag) for flag in flags.id_column or () if flag]
        self._weight_names = () if flags.weight_column is None else (flags.weight_column,)
        if not (flags.targets or self._names):
            raise InputError("give the rows' targets with --targets, or with --target-column")
        if len(set(self._names)) < len(self._names):
            raise InputError("--target-column names a column twice")
        self._targets, self._weights = _found(flags.targets), _found(flags.sample_weight)
        others = [source.path for source in (*self._targets, *self._weights)]
        apart = *self._weight_names, *(own for own, _ in ids)
        selection = reading.selection(*self._names, *apart, fitted=fitted)
        try:
            self.dataset = Dataset.open(patterns, selection, without=others)
        except InputError as error:
            if not (self._targets and self._names):
                raise
            try:  # the targets may be vectors, under the same name as the rows'
                self.dataset = Dataset.open(patterns, replace(selection, beside=apart), others)
            except InputError:
                raise error from None
        if fitted is not None:
            reading.warn_of_other_vectors(self.dataset.files, fitted)
        self.paths: list[Path] = [*self.dataset.paths, *others]
        self._rows = Rows(self.dataset, patterns, selection, ids, flags.id_column == [""])
        self._ids = tuple(name for pair in ids for name in pair)
        if lacking := [own for own, _ in ids if not self._rows.has(own)]:
            raise InputError(f"{self.dataset.paths[0]} has no column {lacking[0]!r} of ids")

    def fingerprint(self, *details: object) -> Fingerprint:
        """A rerun finds its checkpoints by this, so a newer flag is in it only if it is given."""
        flags, names = self._flags, self._names
        weighing = [(len(self._weights), flags.weight_column)] if self._weighted else []
        newer: dict[str, object] = {
            "id": flags.id_column,
            "keep": flags.keep_label,
            "skip": self._reading.skip_missing,
            "spelling": self._reading.details,
        }
        given = [(name, value) for name, value in newer.items() if value]
        column = names if len(names) > 1 else next(iter(names), None)
        return fingerprint(self.paths, self._reading.column, column, *details, *weighing, *given)

    def read(self, reading: Reading) -> tuple[RowTargets, str]:
        """The targets, and where they came from."""
        kept = frozenset(map(str, [*(self._flags.keep_label or ()), *reading.known]))
        request = Request(
            "target",
            self._targets,
            self._flags.targets or (),
            self._names,
            others=(*self._weight_names, *self._ids),
            several=reading.task == "multi-label",
            kept=kept,
            fitted=() if reading.known else reading.names,
        )
        targets = self._rows.paired(request)
        self._refuse_among_features(targets, request.noun)
        _refuse_other_names(targets, request.fitted)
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
        sources, patterns = self._weights, self._flags.sample_weight or []
        if not sources and not all(map(self._rows.has, self._weight_names)):
            sources, patterns = list(targets.sources), list(targets.patterns)
        request = Request("weight", sources, patterns, self._weight_names, (*taken, *self._ids))
        weights = self._rows.paired(request)
        self._refuse_among_features(weights, "weight")
        return weights

    def _refuse_among_features(self, paired: Paired, noun: str) -> None:
        if both := sorted(set(paired.names) & set(dimensions(self.dataset.files))):
            raise InputError(
                f"{both[0]!r} gives the {noun}s in {paired.series.path}, and is a feature in "
                f"{self.dataset.paths[0]}; pass it to --{noun}-column, which leaves it out of the "
                "features, or rename one of them"
            )


def _refuse_other_names(targets: Paired, fitted: Sequence[str]) -> None:
    """Several columns go with a head's outputs by name, where both have names."""
    if min(len(targets.names), len(fitted)) > 1 and set(targets.names) != set(fitted):
        raise InputError(
            f"{targets.series.path} and the head differ in their targets' names: "
            f"{unlike_names(targets.names, fitted)}; give the columns the head's names, "
            f"{listed(fitted)}"
        )


def _id_names(flag: str) -> tuple[str, str]:
    """The rows' name for a column of ids, and the other files'."""
    own, _, other = flag.partition("=")
    return own, other or own


def _found(patterns: Sequence[str] | None) -> list[Source]:
    return find_sources(patterns, also=(".txt",)) if patterns else []
