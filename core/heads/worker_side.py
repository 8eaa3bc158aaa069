"""What a worker makes of a head that it is sent."""

from dataclasses import replace
from functools import partial

from eigenstream.core.devices import mapped
from eigenstream.core.heads.findings import Findings
from eigenstream.core.heads.live import LiveHead
from eigenstream.core.heads.memory import Memory
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.trials import Examiner
from eigenstream.core.heads.validation.repeats import find_repeats
from eigenstream.core.heads.validation.score import Tally, validate, validate_exact
from eigenstream.core.linalg.precision import isolated
from eigenstream.core.transfers import to_device


@isolated()
def own_tally(memory: Memory, live: LiveHead, settings: HeadSettings) -> Tally | None:
    """The head's score on this worker's sampled rows, all of which that head must have heard of."""
    if not set(memory.labels) <= set(labels := live.head.labels):
        return None
    sample = memory.validation.known().relabelled(memory.labels, labels)
    repeats = find_repeats(sample, memory.count, settings.width, len(memory.labels))
    if live.sent_regression is None:
        return validate_exact(live.head, repeats, settings)
    regression = mapped(live.sent_regression, partial(to_device, device=sample.ids.device))
    # Other workers may have copies of these rows.
    return validate(
        regression,
        replace(repeats, whole=repeats.whole and memory.count == live.head.count),
        settings,
    )


def next_findings(last: Findings, live: LiveHead, examiner: Examiner) -> Findings | None:
    """A worker's move in a cross-entropy fit, or None if it has made it already."""
    if live.verdict:
        known = last.verdict and last.verdict.count == live.verdict.count
        return None if known else replace(last, report=None, verdict=live.verdict)
    if live.trial and not (last.report and last.report.trial == live.trial.id):
        return replace(last, report=examiner.report(live.trial))
    return None
