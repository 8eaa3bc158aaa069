"""One reading of the targets and weights, which checks them all before any row is read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from eigenstream.core.accumulator import Batch
from eigenstream.core.checks import at_most
from eigenstream.core.errors import InputError, NonFiniteRowError
from eigenstream.core.heads.settings import MAX_OUTPUTS
from eigenstream.core.heads.targets import Classes, Label, Targets
from eigenstream.core.weights import checked_weights
from eigenstream.store.dataset import Dataset, Piece
from eigenstream.store.labels import MISSING, is_ignored
from eigenstream.store.targets.classes import (
    check_files_agree,
    check_inferred,
    labels_of,
    refuse_indexed,
)
from eigenstream.store.targets.pairing import Paired
from eigenstream.store.targets.spool import Spool
from eigenstream.store.targets.values import NULL, Codes, NotClassesError, numbers
from eigenstream.store.vocabulary import Vocabulary, among, one_numbering, twins

_PIECE_VALUES = 1 << 22


@dataclass(frozen=True)
class Reading:
    """What the values are taken to be."""

    task: str = "auto"
    may_regress: bool = True  # under "auto"
    known: tuple[Label, ...] = ()  # a fitted head's classes, which then come first
    names: tuple[str, ...] = ()  # of its flags or regression targets, or of its classes' codes
    kept: frozenset[str] = frozenset()  # words that are labels, though they look like missing ones
    skip_missing: bool = False


@dataclass(frozen=True)
class RowTargets:
    """Every row's target and weight, to be read beside any run of the rows."""

    values: Spool  # codes, flags or regression targets
    weights: Spool | None
    names: tuple[str, ...] = ()  # of the flags, the regression targets or the classes' codes
    counted: int = 0  # the rows that have a target and some weight
    missing: int = 0  # the rows that lack either, and are skipped
    varied: bool = False  # whether the counted rows' flags or regression targets differ
    labels: tuple[Label, ...] = ()
    # For each code, and last for `NULL`: its place among the labels, or −1.
    places: NDArray[Any] = field(default_factory=lambda: np.empty(0, np.int64))
    class_rows: tuple[float, ...] = ()
    class_weight: tuple[float, ...] = ()  # the sum of each class's sample weights

    @property
    def outputs(self) -> int:
        return 0 if self.labels else self.values.width

    @contextmanager
    def beside(self, piece: Piece) -> Iterator[Batch]:
        """The piece's rows that count. An error about one of them gives its place in the piece."""
        values, weights = self.values.read(*piece.runs[0]), None
        targets: Targets
        if self.labels:
            targets = Classes(self.labels, torch.from_numpy(self.places[values[:, 0]]))
            counts = targets.index >= 0
        else:
            targets = torch.from_numpy(values.astype(np.promote_types(values.dtype, np.float32)))
            counts = ~targets.isnan().any(1)
        if self.weights is not None:
            weights = torch.from_numpy(self.weights.read(*piece.runs[0])[:, 0])
            counts &= weights > 0
        if piece.missing is not None:
            counts &= ~piece.missing
        kept = slice(None) if counts.all() else counts
        try:
            yield Batch(
                piece.rows[kept], targets[kept], weights=None if weights is None else weights[kept]
            )
        except NonFiniteRowError as error:
            raise NonFiniteRowError(int(counts.nonzero()[error.row])) from None

    def rarest(self, span: tuple[int, int], *, flags: bool) -> float:
        """The fewest rows that count in a span: of a class or a flag's value in it, or in all."""
        total, step = np.zeros(1), max(1, _PIECE_VALUES // self.values.width)
        for start in range(*span, step):
            stop = min(start + step, span[1])
            with self.beside(Piece(torch.empty(stop - start, 0), [(start, stop)], 0)) as batch:
                if isinstance(found := batch.targets, Classes):
                    total = total + found.index.bincount(minlength=len(self.labels)).numpy()
                elif flags and found is not None:
                    total = total + torch.cat([found, 1 - found], 1).sum(0).numpy()
                else:
                    total = total + len(batch.rows)
        return float(total[total > 0].min(initial=np.inf))

    def class_totals(self, nullable: Dataset | None, *, by_weight: bool) -> Sequence[float]:
        """Each class's rows, or their weight. Only a pass over `nullable` rows shows the nulls."""
        if nullable is None:
            return self.class_weight if by_weight else self.class_rows
        totals = torch.zeros(len(self.labels), dtype=torch.float64)
        for piece in nullable.pieces(max(1, _PIECE_VALUES // nullable.width)):
            with self.beside(piece) as batch:
                index = cast(Classes, batch.targets).index
                totals += index.bincount(batch.weights if by_weight else None, len(totals))
        return totals.tolist()


def read_targets(targets: Paired, weights: Paired | None, reading: Reading) -> RowTargets:
    """Integers and strings are labels and fractions are regression targets, unless told."""
    survey = _Survey(targets, weights, reading)
    if reading.task in ("regress", "multi-label"):
        return survey.numbers()
    try:
        return survey.classes()
    except NotClassesError:
        if reading.task == "auto" and reading.may_regress:
            return survey.numbers()
        raise


class _Survey:
    def __init__(self, targets: Paired, weights: Paired | None, reading: Reading) -> None:
        self._targets, self._weighing, self._reading = targets, weights, reading
        self._weights = None if weights is None else _weights(weights)
        self._path, self._missing = targets.series.path, 0

    def numbers(self) -> RowTargets:
        flags, series = self._reading.task == "multi-label", self._targets.series
        one_numbering({column.path: column.classes for column in series.columns})
        meant = "a flag of 0 or 1" if flags else "a finite number"
        if self._reading.task == "auto":
            meant += " (if these are labels, pass --task classify)"
        values = self._targets.in_row_order(numbers(series, meant, flags=flags), np.nan)
        counted, varied, first, self._missing = 0, False, None, 0
        for start, batch in self._batches(values):
            own = batch[self._counting(start, np.isnan(batch).any(1), "target") > 0]
            first = own[0] if first is None and len(own) else first
            counted, varied = counted + len(own), varied or bool((own != first).any())
        self._refuse_none(counted)
        names = self._targets.names if len(self._targets.names) == values.width else ()
        return RowTargets(values, self._weights, names, counted, self._missing, varied)

    def classes(self) -> RowTargets:
        reading, series = self._reading, self._targets.series
        codes = Codes(series, may_regress=reading.task == "auto" and reading.may_regress)
        values = self._targets.in_row_order(codes.spool, NULL)
        rows, weight = self._tally(values, codes)
        used = [
            code for code in np.flatnonzero(rows).tolist() if not is_ignored(codes.spellings[code])
        ]
        self._refuse_none(counted := int(rows[used].sum()))
        used, vocabulary = labels_of(codes, set(used), series)
        found = vocabulary.labels
        refuse_indexed(found, counted, series)
        if reading.task == "auto":
            sizes = Counter[Label]()
            for label, size in zip(found, rows[used].tolist(), strict=True):
                sizes[label] += size
            check_inferred(sizes, series, floats=codes.floats, may_regress=reading.may_regress)
            check_files_agree(codes, dict(zip(used, found, strict=True)), series)
        if reading.known:
            found = self._as_known(vocabulary)
        labels = (*reading.known, *sorted(set(found) - set(reading.known), key=_in_order))
        if not reading.known:
            at_most(f"the number of classes in {self._path}", len(labels), MAX_OUTPUTS)
        index, places = {label: n for n, label in enumerate(labels)}, np.full(len(rows), -1)
        places[used] = [index[label] for label in found]
        by_class = (np.bincount(places[used], sums[used], len(labels)) for sums in (rows, weight))
        class_rows, class_weight = (tuple(sums.tolist()) for sums in by_class)
        return RowTargets(
            values,
            self._weights,
            vocabulary.names,
            counted=counted,
            missing=self._missing,
            labels=labels,
            places=places,
            class_rows=class_rows,
            class_weight=class_weight,
        )

    def _as_known(self, given: Vocabulary) -> list[Label]:
        reading = self._reading
        found = among(Vocabulary("the head", reading.known, reading.names), given)
        spelling = dict[Label, Label](enumerate(reading.names))
        known, own = ({spelling.get(x, x) for x in each} for each in (reading.known, found))
        if words := twins(known, own - (reading.kept - known)):
            raise InputError(
                f"the head and {self._path} may spell one class two ways: {words}; spell them "
                "alike, or pass the second to --keep-label if it is another class"
            )
        return found

    def _tally(self, values: Spool, codes: Codes) -> tuple[NDArray[Any], NDArray[Any]]:
        """The rows and the weight of each code, and last of `NULL`."""
        spellings = [*codes.spellings, ""]
        nulls = MISSING - self._reading.kept
        absent = np.array([isinstance(word, str) and word.strip() in nulls for word in spellings])
        rows, weight = np.zeros(len(absent), np.int64), np.zeros(len(absent))
        for start, batch in self._batches(values):
            own = batch[:, 0] % len(absent)
            word = str(spellings[own[absent[own].argmax()]]).strip()
            also = f", or --keep-label {word} if that is a class" if word else ""
            weights = self._counting(start, absent[own], "label", also)
            rows += np.bincount(own[weights > 0], minlength=len(absent))
            weight += np.bincount(own, weights, len(absent))
        return rows, weight

    def _batches(self, values: Spool) -> Iterator[tuple[int, NDArray[Any]]]:
        return ((start, values.read(start, stop)) for start, stop in values.runs())

    def _counting(
        self, start: int, absent: NDArray[Any], noun: str, also: str = ""
    ) -> NDArray[Any]:
        """The weights of some rows, with zeros for those that lack a target or a weight."""
        weights, stop = np.ones(len(absent)), start + len(absent)
        self._refuse_missing(self._targets, start, absent, noun, also)
        if self._weights and self._weighing:
            weights = self._weights.read(start, stop)[:, 0]
            self._refuse_missing(self._weighing, start, np.isnan(weights), "weight")
        skipped = absent | np.isnan(weights)
        self._missing += int(skipped.sum())
        return np.where(skipped, 0.0, weights)

    def _refuse_missing(
        self, paired: Paired, start: int, absent: NDArray[Any], noun: str, also: str = ""
    ) -> None:
        if absent.any() and not self._reading.skip_missing:
            where = paired.where(start + int(absent.argmax()))
            raise InputError(f"{where} has no {noun}; pass --skip-missing to skip such rows{also}")

    def _refuse_none(self, counted: int) -> None:
        if not counted:
            cause = "each lacks a target, or has the label -100 or no weight"
            raise InputError(f"{self._path}: no row counts, as {cause}")


def _in_order(label: Label) -> tuple[bool, Label]:
    return isinstance(label, str), label


def _weights(paired: Paired) -> Spool:
    weights, some = paired.in_row_order(numbers(paired.series, "a weight"), np.nan), False
    if weights.width != 1:
        raise InputError(f"{paired.series.path} has {weights.width:,} weights a row, not one")
    for start, stop in weights.runs():
        own = torch.from_numpy(weights.read(start, stop)[:, 0]).nan_to_num()
        for row in (int(own.argmin()), int(own.argmax())):
            try:
                checked_weights(own[row, None], 1)
            except InputError:
                found = f"a negative or unusable weight: {own[row]:g}"
                raise InputError(f"{paired.where(start + row)} has {found}") from None
        some |= bool(own.any())
    if not some:
        raise InputError(f"{paired.series.path}: every sample weight is zero")
    return weights
