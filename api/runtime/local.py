"""Coordinators with no server: they take a step when they are asked for the model."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from eigenstream.core.errors import InputError
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.method import Contribution, Contributions, StreamState
from eigenstream.proto.streams import StreamSpec
from eigenstream.runtime.coordinator import Coordinator, Start
from eigenstream.runtime.ranks import ALONE, RankGroup
from eigenstream.store.results import Result
from eigenstream.worker.client.stream import Stamps, WorkerStream

Whole = dict[str, tuple[StreamSpec, Contribution | None]]  # all that one rank has, by stream


class LocalCoordinator(Coordinator):
    """For one process. Everything stays on the rows' device."""

    def __init__(self, ranks: RankGroup = ALONE) -> None:
        super().__init__(ranks)
        self._sent: dict[str, Stamps] = {}
        # On rank 0, by stream: each rank's contribution, and whether the model lacks any.
        self._held: dict[str, dict[str, Contribution]] = {}
        self._behind: set[str] = set()

    def latest(self, name: str, *, hold: bool = False, start: Start = None) -> Any:
        stream = self.streams[name]

        def give() -> tuple[bool, Contribution | None]:
            if hold:
                return True, None
            new = self._since(stream, self._sent.get(name, {}))
            self._sent[name] = stream.pending.stamps
            return False, new

        def step(given: list[tuple[bool, Contribution | None]]) -> tuple[Any, list[int]]:
            state, live = self._receive(stream, [new for _, new in given]), None
            if name in self._behind and not any(held for held, _ in given):
                before = start() if start else stream.live
                live = None if (after := replace(state, live=before).step()) is before else after
                self._behind.remove(name)
            return live, [part.count for part in state.contributions.values()]

        live, counts = self.ranks.agree(give, step)
        stream.live, stream.others = live or stream.live, sum(counts) - counts[self.ranks.place[0]]
        return live

    def result(self) -> Result:
        for name, stream in self.streams.items():
            if stream.spec.method.iterative:
                self.latest(name)
        return self.ranks.agree(self._whole, self._solve)

    def catch_up(self) -> None:
        """It is never behind."""

    def close(self, *, flush: bool = True) -> None:
        """Nothing runs in the background."""

    def _whole(self) -> Whole:
        return {name: (s.spec, self._since(s, {})) for name, s in self.streams.items()}

    def _since(self, stream: WorkerStream, sent: Stamps) -> Contribution | None:
        return stream.pending.here(sent)

    def _receive(self, stream: WorkerStream, news: list[Contribution | None]) -> StreamState:
        """Statistics that come in one call are all of one age."""
        name, given = stream.spec.name, {str(rank): new for rank, new in enumerate(news)}
        held = self._held.setdefault(name, dict.fromkeys(given, Contribution()))
        changed = {rank: held[rank].updated(new) for rank, new in given.items() if new}
        clock = sum(part.count for part in (held | changed).values())
        for rank, part in changed.items():
            held[rank] = replace(part, clock=clock) if part.count > held[rank].count else part
            self._behind.add(name)
        return StreamState(name, stream.spec.method, held, clock)

    def _solve(self, ranks: list[Whole]) -> Result:
        specs = {name: spec for whole in ranks for name, (spec, _) in whole.items()}
        solvers = {}
        for name, spec in specs.items():
            found = [whole[name] for whole in ranks if name in whole]
            if any(other != spec for other, _ in found):
                raise InputError(f"the ranks disagree on the width or the settings of {name!r}")
            held = {str(rank): part for rank, (_, part) in enumerate(found) if part}
            solvers[name] = partial(self._answer, StreamState(name, spec.method, held))
        return Result.solved(solvers, {name: s.layer for name, s in specs.items() if s.layer})

    def _answer(self, state: StreamState) -> Any:
        stream = self.streams.get(state.name)
        return replace(state, live=stream.live if stream else None).solve()


class GroupCoordinator(LocalCoordinator):
    """For the ranks of a process group, however many. Rank 0 of several does the maths on the CPU.

    Ranks hear of each other's rows in `latest`, and fade by them. Ranks that never call it are not
    `synced`. Each then fades by its share of the half-life, and is weighed by its count at the end.
    At steady rates that gives every rank its due weight, and the rows their due mean age.
    """

    def __init__(self, ranks: RankGroup, *, synced: bool = True) -> None:
        super().__init__(ranks)
        self._synced = synced

    def open(self, spec: StreamSpec) -> WorkerStream:
        if not self._synced and (half_life := spec.method.settings.half_life):
            settings = replace(spec.method.settings, half_life=half_life / self.ranks.place[1])
            spec = replace(spec, method=replace(spec.method, settings=settings))
        return super().open(spec)

    def result(self) -> Result:
        """Unless they are synced, the ranks may have unlike streams, so they meet only once."""
        return super().result() if self._synced else self.ranks.agree(self._whole, self._solve)

    def _answer(self, state: StreamState) -> Any:
        if self._synced:
            return super()._answer(state)
        state = replace(state, contributions=_by_count(state))
        return (replace(state, live=state.step()) if state.method.iterative else state).solve()

    def _since(self, stream: WorkerStream, sent: Stamps) -> Contribution | None:
        return stream.pending.since(sent) if self.ranks.place[1] > 1 else stream.pending.here(sent)


def _by_count(state: StreamState) -> Contributions:
    """Each rank's contribution, weighed by its rows and not by what its own fading left of them."""
    settings, parts = state.method.settings, state.contributions
    if not (half_life := settings.half_life):
        return parts
    left, scale = {rank: part.weight for rank, part in parts.items() if part.weight}, 1.0
    if left and isinstance(settings, HeadSettings):
        # A head's weight includes its rows' own weights, and its size sets that of a fixed ridge.
        span = half_life / math.log(2)
        left = {rank: -span * math.expm1(-parts[rank].count / span) for rank in left}
        scale = sum(left.values()) / sum(parts[rank].count for rank in left)
    factors = {rank: scale * parts[rank].count / weight for rank, weight in left.items()}
    return {rank: replace(part, age_weight=factors.get(rank, 1.0)) for rank, part in parts.items()}
