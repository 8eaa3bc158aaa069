"""Solving a job's result from its caches at one moment, away from the hub's lock."""

from collections.abc import Sequence
from dataclasses import dataclass

from eigenstream.core.errors import IncompleteError
from eigenstream.core.heads.result import Head
from eigenstream.core.linalg.precision import precise
from eigenstream.core.subspace.result import Subspace, refine
from eigenstream.core.subspace.summary import pool
from eigenstream.server.streams import Caches, Stream, SubspaceStream
from eigenstream.store.results import Result


@dataclass(frozen=True)
class Snapshot:
    streams: Sequence[tuple[Stream, Caches, int]]  # each with its caches and its clock
    drafting: bool  # whether the result is a draft for a second pass
    draft: bytes  # set once every shard has been measured along it
    lacking: str  # the sites or shards that have not finished

    @precise()
    def solve(self) -> bytes:
        draft = Result.from_bytes(self.draft) if self.draft else None
        answers: dict[str, Subspace | Head] = {}
        for stream, caches, clock in self.streams:
            name = stream.spec.name
            if draft is not None and isinstance(stream, SubspaceStream):
                answer: Subspace | Head = _measured(draft.subspace(name), caches, stream)
            else:
                with stream.lock:
                    answer = stream.solve(caches, clock)
            if isinstance(stream, SubspaceStream) and isinstance(answer, Subspace):
                answer = answer.covering(None if self.drafting else stream.settings.share)
            answers[name] = answer
        layers = {s.spec.name: s.spec.layer for s, _, _ in self.streams if s.spec.layer}
        return Result(answers, layers, self.lacking).to_bytes()


def _measured(draft: Subspace, caches: Caches, stream: SubspaceStream) -> Subspace:
    codes = [cache.codes for cache in caches.values() if cache.codes]
    rows = sum(cache.count for cache in caches.values())
    if (measured := sum(part.count for part in codes)) != rows:
        raise IncompleteError(f"the second pass saw {measured:,} rows of {rows:,}")
    return refine(draft, pool(codes), stream.settings)
