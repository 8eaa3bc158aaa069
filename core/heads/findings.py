"""What a worker finds by trying a head on rows that it does not push."""

from dataclasses import dataclass

from eigenstream.core.heads.softmax.fit import Verdict
from eigenstream.core.heads.softmax.trials import Report
from eigenstream.core.heads.validation.score import Tally


@dataclass(frozen=True)
class Findings:
    """A head's `Contribution.measurement`."""

    tally: Tally | None = None  # from a worker that withholds its sampled rows
    # The rest is for a cross-entropy fit, which begins once every worker offers some passes.
    passes: int = 0
    report: Report | None = None
    verdict: Verdict | None = None  # handed back, so that it is stored with the worker's slot
