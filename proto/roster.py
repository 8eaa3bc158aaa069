"""Words for the rows that a live job's result may lack."""

from collections.abc import Collection, Sequence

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


def _workers(names: Collection[str]) -> str:
    return f"worker{'s' * (len(names) > 1)} {listed(sorted(names), _MOST_NAMED)}"
