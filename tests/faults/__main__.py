import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.faults import fits
from tests.faults.live import Live
from tests.faults.scenario import FAULTS, context

JOBS = {
    "attach on two": partial(Live, "attach", 2),
    "softmax": partial(fits.Fit, "softmax"),
    "probe on two": partial(Live, "probe", 2),
    "sketch": partial(fits.Fit, "sketch"),
    "attach": partial(Live, "attach", 1),
    "exact": partial(fits.Fit, "exact"),
    "head": partial(fits.Fit, "head"),
}
# Imported once, so that a process that is killed is back in a moment.
_IMPORTS = [
    *(f"eigenstream.launch.{name}" for name in ("fitting", "head_fitting", "hosting")),
    *(f"eigenstream.server.{name}" for name in ("service", "metrics", "health")),
    *("pydantic", "tests.faults.fits"),
]
_LIVE_IMPORTS = ["eigenstream.worker.client.uplinks", "tests.faults.live", "torch._dynamo"]


def plan_for(scenario, most, deck, chance):
    """Faults come from a shuffled deck, so that each kind gets its turn."""
    for phase in scenario.phases[:most]:
        usable = [f for f in FAULTS if f != "lose the disk" or phase in scenario.early]
        if not set(usable).intersection(deck):
            deck += chance.sample(FAULTS, len(FAULTS))
        deck.remove(fault := next(fault for fault in deck if fault in usable))
        yield phase, fault


def inflict(total, seed, jobs):
    """Run jobs in turn until `total` faults have fired. Returns them, and the shards that moved."""
    live = any(JOBS[job].func is Live for job in jobs)
    context.set_forkserver_preload(_IMPORTS + _LIVE_IMPORTS * live)
    chance, fired, deck, moved = random.Random(seed), [], [], 0
    for job in itertools.cycle(jobs):
        scenario = JOBS[job]()
        if not (plan := list(plan_for(scenario, total - len(fired), deck, chance))):
            break
        with tempfile.TemporaryDirectory() as folder:
            try:
                scenario.run(Path(folder), plan)
            except AssertionError as error:
                error.add_note(f"in {job!r}, after {scenario.fired}")
                for log in sorted(Path(folder).glob("*.log")):
                    error.add_note(f"{log.name}:\n{log.read_text()[-1500:]}")
                raise
        fired += [(job, *each) for each in plan]
        print(f"{job}: right, with {len(fired)} faults so far", file=sys.stderr)
        moved += scenario.seen["shards moved"]
    return fired, moved


def main(total, seed="0", *jobs):
    began = time.monotonic()
    fired, moved = inflict(int(total), int(seed), jobs or JOBS)
    for column in zip(*fired, strict=True):
        print(dict(Counter(column)))
    print(f"{moved} shards moved to another worker")
    seconds = time.monotonic() - began
    print(f"{len(fired)} faults fired in {seconds:.0f} s, and every result was right")


main(*sys.argv[1:])
