"""Choosing how many of a result's components each stream uses."""

from collections.abc import Mapping
from numbers import Integral, Real

from torch import nn

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.budget import allot
from eigenstream.core.subspace.result import Subspace
from eigenstream.store.results import Result
from eigenstream.worker.capture.modules import matches

Rank = int | float | None  # a number of components, a share of variance, or all that were fitted
Ranks = Rank | Mapping[str, Rank]


def choose_ranks(result: Result, total: int) -> dict[str, int]:
    """Each stream's rank under one budget, for the `rank=` of `apply` and `export_lora`.

    The ranks add up to `total`, and keep the largest mean share of variance. Each lies between one
    and the rank that was fitted, so fit about twice the mean rank that you want.
    """
    if not _whole(total):
        raise InputError(f"the total must be a whole number, not {total!r}")
    if not result:
        raise InputError("the result has no streams")
    return dict(zip(result, allot([result.subspace(name) for name in result], total), strict=True))


def truncated(result: Result, rank: Ranks, modules: Mapping[str, nn.Module]) -> dict[str, Subspace]:
    """The result's subspaces, each cut to its rank.

    In a mapping, a stream's own name comes first, and then the first glob that matches the stream
    or its module. Every key must match a stream, and every stream a key.
    """
    ranks = _by_stream(result, rank, modules) if isinstance(rank, Mapping) else None
    return {
        name: _cut(name, result.subspace(name), rank if ranks is None else ranks[name])
        for name in result
    }


def _by_stream(
    result: Result, ranks: Mapping[str, Rank], modules: Mapping[str, nn.Module]
) -> dict[str, Rank]:
    def covers(key: str, stream: str) -> bool:
        names = {stream, result.layers.get(stream, {}).get("module", stream)}
        return key == stream or any(matches(key, name, modules) for name in names)

    for key in ranks:
        if not isinstance(key, str) or not (key in result or any(covers(key, s) for s in result)):
            raise InputError(f"{key!r} in rank= matches no stream of the result")
    chosen = {}
    for stream in result:
        keys = iter([stream]) if stream in ranks else (key for key in ranks if covers(key, stream))
        if (first := next(keys, None)) is None:
            raise InputError(f"no key in rank= matches {stream!r}; '**': None keeps the rest whole")
        chosen[stream] = ranks[first]
    return chosen


def _cut(name: str, subspace: Subspace, rank: object) -> Subspace:
    fitted = len(subspace.components)
    if rank is None:
        return subspace
    if isinstance(rank, Real) and 0 < (share := float(rank)) < 1:
        held = float(subspace.explained_variance_ratio.cumsum(0)[-1])
        if held < share and subspace.rank == fitted < subspace.width:
            raise InputError(
                f"{name!r}: the {fitted} components fitted hold {held:.4g} of the variance, "
                f"not {share}; fit a higher rank"
            )
        return subspace.truncated(max(subspace.rank, 1)).covering(share)
    if not (isinstance(rank, Integral) and _whole(rank) and 0 < int(rank) <= fitted):
        raise InputError(
            f"{name!r}: rank {rank!r} is neither among the {fitted} fitted nor a share below 1"
        )
    return subspace.truncated(int(rank))


def _whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
