"""How much memory a head takes on a server. benchmarks/budget.py checks these bounds."""

import math

from eigenstream.core.footprint import Footprint, Load
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.trials import FOLDS
from eigenstream.core.heads.validation.sample import SIZE

_LABEL = 256  # bytes, with a long name
_ROUND_COPIES = 56  # of a trial's heads: L-BFGS's 24, and two for each ridge that may be tried
_NEWTON_COPIES = 24  # of them, while a step is found
_SCORE_COPIES = 16  # of the sampled rows' scores, while they are validated


def head_footprint(settings: HeadSettings, load: Load) -> Footprint:
    """Any worker may come to have every class."""
    width = settings.width
    classes = 0 if settings.outputs else max(len(load.shared or ()), load.classes)
    outputs, selected = settings.outputs + classes, settings.memory == "selected"
    columns, balanced = width + outputs, settings.class_weight == "balanced"
    square, head = 8 * (width + 1) ** 2, 8 * outputs * (width + 1)
    joint = 8 * columns * (width + 2 if selected else columns + 1)
    sampled = min(load.rows or SIZE, SIZE)
    sample = sampled * (48 + 4 * (width + settings.outputs) * (not settings.private))
    softmax = settings.loss == "cross-entropy"
    fitted = softmax and load.rows is not None
    trial = fitted * head * min(math.ceil(FOLDS * SIZE / (load.rows or 1)), FOLDS)

    memory = classes * square if balanced else joint
    contribution = memory + sample + _LABEL * classes + softmax * 2 * head + trial
    # A solver keeps the pooled memory, two spectra and a few heads. It keeps each worker's sample
    # and, for gradients or selected rows, its memory, which may have been replaced since.
    solver = joint + 2 * square + 6 * head + (load.workers + 1) * sample
    if softmax or selected:
        solver += load.workers * (joint + head)
    # The last solver stays while the next is built, from memories that have all the labels.
    building = solver + (0 if softmax else load.workers * joint) + joint + 3 * square
    if selected:
        building += 4 * load.workers * joint
    if not settings.private:
        pairs = sampled * (6 if settings.outputs else 2)  # among which near-copies are sought
        building += sampled * (8 * (_SCORE_COPIES * outputs + 4 * width) + pairs)
    return Footprint(
        contribution=contribution,
        wire=contribution,  # just fewer rows than columns, which is more than a triangle
        model=solver + _ROUND_COPIES * trial,
        answer=4 * head + 8 * width + trial + _LABEL * classes + fitted * 24 * sampled,
        work=max(building, _NEWTON_COPIES * trial + load.workers * trial),
        detail=2 * square + head,
    )
