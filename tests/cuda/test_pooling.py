"""A server on a card that pools many sketches."""

import numpy as np
import torch

from eigenstream.core.devices import moved
from tests import standin, truth
from tests.standin import counts
from tests.test_pooling import state, usual


def test_it_gives_the_cpus_answer_with_no_more_waits_for_more_workers(tf32):
    expected, waits = state(usual()).solve(), []
    for copies in (1, 3):
        many = state([moved(part, torch.device("cuda")) for part in usual()] * copies)
        counts.reset()
        found, start = many.solve_from(None)
        waits.append(counts.total("wait"))
        for each in (found, many.solve_from(start)[0]):
            np.testing.assert_allclose(each.explained_variance, expected.explained_variance, 0.02)
            assert truth.distance(each.components[:4], expected.components[:4]) < 0.05
    if standin.active():
        assert waits[1] <= waits[0] <= 12, counts.by_line("wait")
