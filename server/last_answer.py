"""What saves a server from solving an unchanged stream twice."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eigenstream.core.method import StreamState


class LastAnswer:
    """A stream's latest answer, and what it was solved from. Its job's solves take turns."""

    def __init__(self) -> None:
        self._value: Any = None
        self._moment: object = None
        self._sources: list[weakref.ref[Any]] = []  # weak, so that replaced summaries are freed

    def of(self, state: StreamState, solve: Callable[[StreamState], Any], *, warm: bool) -> Any:
        """`solve(state)`, unless that was the last answer. If `warm`, it may start from that."""
        sources = list(state.contributions.values())
        moment = state.clock, state.method.iterative and state.live and state.live.version
        known = [id(source()) for source in self._sources]
        if moment != self._moment or known != [id(source) for source in sources]:
            self._value = solve(replace(state, last=self._value) if warm else state)
            self._moment, self._sources = moment, [weakref.ref(source) for source in sources]
        return self._value
