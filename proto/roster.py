"""Words for the rows that a live job's result may lack."""

from collections.abc import Collection, Mapping, Sequence

from eigenstream.core.checks import listed
from eigenstream.proto import service_pb2 as pb

_MOST_NAMED = 64  # `status --json` has them all


def lacking(rosters: Sequence[pb.Roster], askers: Collection[str] = ()) -> str:
    """`askers` are workers that have just pushed all their rows, and so lack none yet."""
    unfinished = {name for roster in rosters for name in roster.unfinished} - set(askers)
    rewound = {name for roster in rosters for name in roster.rewound}
    parts = (
        ("any further rows of the unfinished {}", unfinished),
        ("rows that {} had pushed before going back to an older state", rewound),
    )
    return ", and ".join(words.format(_workers(names)) for words, names in parts if names)


def lost(rosters: Mapping[int, pb.Roster], servers: Sequence[str]) -> list[str]:
    """Words for the finished workers that some server no longer knows, from each one's roster."""
    members, found = [each for roster in rosters.values() for each in roster.members], []
    for place, roster in sorted(rosters.items()):
        known = {member.run for member in roster.members}
        if names := {m.name for m in members if place in m.servers and m.run not in known}:
            found.append(f"the rows of {_workers(names)} that {servers[place]} has lost")
    return found


def doubled(job: str, earlier: Sequence[str]) -> str:
    return (
        f"job {job!r} has the rows of {listed(earlier)} again from later workers, so some or all "
        "count twice; use a new job name, or `eigenstream delete --site` each of the former"
    )


def _workers(names: Collection[str]) -> str:
    return f"worker{'s' * (len(names) > 1)} {listed(sorted(names), _MOST_NAMED)}"
