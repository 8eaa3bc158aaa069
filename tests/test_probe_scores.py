"""A live probe's score, when its workers finish one after another."""

import pytest
import torch

import eigenstream as es
from tests import truth
from tests.models import Masked

ROWS, LABELS = map(torch.from_numpy, truth.blobs(6000, 12, 3, noise=3))
OWN, NEW = torch.randperm(6000, generator=torch.Generator().manual_seed(0)).split(3000)


def in_turn(address, job, shards, targets=LABELS, rows=ROWS, **options):
    model = Masked()
    for shard in shards:
        probes = es.probe(model, "layer", ridge=1.0, server=address, job=job, **options)
        with torch.no_grad(), probes, probes.targets(targets[shard]):
            model(rows[shard])
    return probes.result()["layer"]


@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced"}], ids=["plain", "balanced"])
def test_the_last_worker_stands_for_others_like_it(served, options):
    head = in_turn(served[1], f"alike{len(options)}", OWN.split(1000), **options)
    on_new = float((head.predict(ROWS[NEW]) == LABELS[NEW]).double().mean())
    assert head.validation_score == pytest.approx(on_new, abs=0.04)


def test_there_is_no_score_if_it_has_other_classes(served):
    head = in_turn(served[1], "sorted", [OWN[LABELS[OWN] == label] for label in range(3)])
    assert (head.count, head.validation_score) == (3000, None)


def test_there_is_no_score_if_it_has_other_features(served):
    rows = ROWS.index_add(0, OWN[2000:], ROWS.std(0).expand(1000, -1))
    head = in_turn(served[1], "shifted", OWN.split(1000), rows=rows)
    assert (head.count, head.validation_score) == (3000, None)


def test_there_is_no_score_if_it_has_another_range_of_a_target(served):
    targets = (ROWS[:, 0] + torch.randn(6000, generator=torch.Generator().manual_seed(1))).float()
    head = in_turn(served[1], "ranges", OWN[targets[OWN].argsort()].split(1000), targets)
    assert (head.count, head.validation_score) == (3000, None)
