"""What saves a server from solving an unchanged stream twice."""

import weakref
from collections.abc import Callable
from typing import Any

from eigenstream.core.method import StreamState


class LastAnswer:
    """A stream's latest answer, and what it was solved from. Its job's solves take turns."""

    def __init__(self) -> None:
        self._value: Any = None
        self._start: Any = None  # see `Method.solve_from`
        self._moment: object = None
        self._sources: list[weakref.ref[Any]] = []  # weak, so that replaced summaries are freed

    def of(self, state: StreamState, solve: Callable[[StreamState], Any], *, warm: bool) -> Any:
        """`solve(state)`, unless that was the last answer. A `warm` solve starts from that one."""
        sources = list(state.contributions.values())
        moment = state.clock, state.method.iterative and state.live and state.live.version
        known = [id(source()) for source in self._sources]
        if moment != self._moment or known != [id(source) for source in sources]:
            found = state.solve_from(self._start) if warm else (solve(state), None)
            self._value, self._start = found
            self._moment, self._sources = moment, [weakref.ref(source) for source in sources]
        return self._value
