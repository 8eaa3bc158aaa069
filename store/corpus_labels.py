"""What a corpus's labels are, from one reading that checks them all before a model runs."""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.core.heads.targets import IGNORED_LABEL, Label, united
from eigenstream.store.documents import Document, check_text
from eigenstream.store.labels import is_ignored
from eigenstream.store.vocabulary import lookalikes

_TEXT, _INTEGER, _FLOAT, _NUMBER = "text", "an integer", "a float", "a number"
_KINDS = {str: _TEXT, int: _INTEGER, float: _FLOAT, bool: "true or false"}
_ASK_TASK = "; pass --task regress or classify"


@dataclass(frozen=True)
class CorpusLabels:
    """The task that the labels set, and how each becomes a target."""

    task: str  # never "auto"
    by_word: bool
    classes: tuple[Label, ...] = ()
    counts: tuple[int, ...] = ()  # of each class's labels
    outputs: int = 0  # regression targets or flags
    names: tuple[Label, ...] = ()  # of the flags, where records list the names that apply

    def target(self, label: Any) -> Label | list[float]:
        if is_ignored(label):
            return [IGNORED_LABEL] * self.outputs or IGNORED_LABEL
        if self.names:
            return [name in label for name in self.names]
        if self.outputs:
            return label if isinstance(label, list) else [label]
        return label if isinstance(label, str) else int(label)


def survey(documents: Iterable[Document], task: str) -> CorpusLabels:
    """Floats are regression targets and the rest are classes, unless `task` says."""
    found = _Survey(task)
    for document in documents:
        found.add(document)
    return found.labels()


class _Survey:
    def __init__(self, task: str) -> None:
        self._task, self._counted = task, False
        self._forms, self._kinds, self._lengths = _Tally(), _Tally(), _Tally()
        self._values = _Tally()  # the classes, flags or names
        self._fractions = False
        self._repeat = ""  # the first record whose list holds a value twice

    def add(self, document: Document) -> None:
        where, weight, labels = document.where, document.weight, [document.label]
        if not isinstance(weight, int | float) or not 0 <= weight <= sys.float_info.max:
            raise InputError(f"{where} has a negative or unusable weight: {weight!r:.40}")
        self._forms.add("a label for each word" if document.by_word else "one label", where)
        if document.by_word:
            assert isinstance(document.content, list)
            if (words := len(document.content)) != len(labels := document.label):
                raise InputError(f"{where} has {words:,} words but {len(labels):,} labels")
        for label in labels:
            if not is_ignored(label):
                self._add(label, where, counts=weight > 0)

    def labels(self) -> CorpusLabels:
        by_word, kind = self._forms.only() == "a label for each word", self._kind()
        if not self._counted:
            raise InputError("no record counts: each has no text, no weight or the label -100")
        if self._task == "multi-label":
            return self._multi_label(by_word)
        if kind == _FLOAT and not self._fractions:
            raise InputError(f"the labels are floats, yet all are whole{_ASK_TASK}")
        if self._task == "regress" or kind == _FLOAT:
            return CorpusLabels("regress", by_word, outputs=int(self._lengths.only("{} targets")))
        if self._task == "auto" and kind == _TEXT:
            self._refuse_lookalikes()
        classes = united(list(self._values))
        return CorpusLabels("classify", by_word, classes, tuple(self._values[c] for c in classes))

    def _add(self, label: Any, where: str, *, counts: bool) -> None:
        several, task = isinstance(label, list), self._task
        values = label if several else [label]
        if task == "multi-label" and not several:
            raise InputError(f"{where} needs a list of names or flags for --task multi-label")
        if task != "multi-label" and not values:
            raise InputError(f"{where} has an empty list, which needs --task multi-label")
        self._lengths.add(len(values), where)
        for value in values:
            kind = self._checked_kind(value, where)
            regressed = task == "regress" or kind == _FLOAT
            if several and task != "multi-label" and not regressed:
                raise InputError(
                    f"{where} has a list for a label: pass --task multi-label or regress, "
                    "or for a label a word give the text as a list of words"
                )
            self._kinds.add(kind, where)
            if counts and not regressed:
                self._values.add(value if kind == _TEXT else int(value), where)
            self._fractions |= kind == _FLOAT and not value.is_integer()
        if len(set(values)) < len(values):
            self._repeat = self._repeat or where
        self._counted |= counts

    def _checked_kind(self, value: Any, where: str) -> str:
        """Once the task is given, it does not matter whether 1 was saved as 1.0."""
        kind, task = _KINDS.get(type(value)), self._task
        if kind == _TEXT:
            check_text(where, value)
            usable = task != "regress" and bool(value.strip())
        elif task == "regress" or (task == "auto" and kind == _FLOAT):
            usable = kind is not None and abs(value) <= sys.float_info.max
        else:
            usable = kind is not None and abs(value) < 2**63 and not value % 1
        if kind is None or not usable:
            meant = "a label" if task == "auto" else f"a label for --task {task}"
            raise InputError(f"{where} has {value!r:.40}, which cannot be {meant}")
        return _NUMBER if task != "auto" and kind in (_INTEGER, _FLOAT) else kind

    def _kind(self) -> str:
        numbers = self._kinds.keys() == {_INTEGER, _FLOAT}
        return self._kinds.only("a label that is {}", _ASK_TASK if numbers else "")

    def _refuse_lookalikes(self) -> None:
        if alike := lookalikes(map(str, self._values)):
            first, other = (f"{self._values.first[label]} has {label!a}" for label in alike)
            raise InputError(
                f"{other}, and {first}; "
                "spell them alike, or pass --task classify if they are two classes"
            )

    def _multi_label(self, by_word: bool) -> CorpusLabels:
        """Lists of nothing but 0 and 1 are flags. Any others name the labels that apply."""
        if len(self._values) < 2:
            raise InputError("the lists hold fewer than two values, so there is nothing to learn")
        if self._values.keys() == {0, 1}:
            outputs = int(self._lengths.only("{} flags"))
            if outputs < 2:
                raise InputError("multi-label targets need two or more flags a record")
            return CorpusLabels("multi-label", by_word, outputs=outputs)
        names = united(list(self._values))
        if self._repeat and isinstance(names[0], int):
            other = next(name for name in names if name not in (0, 1))
            raise InputError(f"{self._repeat} repeats a number as flags do, but {other} is no flag")
        return CorpusLabels("multi-label", by_word, outputs=len(names), names=names)


class _Tally(Counter[Label]):
    """How often each variety of something occurs, and where it first does."""

    def __init__(self) -> None:
        super().__init__()
        self.first: dict[Label, str] = {}

    def add(self, variety: Label, where: str) -> None:
        self[variety] += 1
        self.first.setdefault(variety, where)

    def only(self, words: str = "{}", hint: str = "") -> str:
        """The one variety, if any. Of several, the rarest is refused."""
        ranked = [variety for variety, _ in self.most_common()]
        if len(ranked) > 1:
            odd, usual = (f"{self.first[v]} has {words.format(v)}" for v in (ranked[-1], ranked[0]))
            raise InputError(f"{odd}, but {usual}{hint}")
        return str(ranked[0]) if ranked else ""
