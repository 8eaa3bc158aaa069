"""Ranks under one budget, and the forms that `rank=` takes."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import eigenstream as es
from eigenstream.ranks import truncated
from eigenstream.worker.capture.modules import named_modules
from tests import truth

FITTED = 6
ROWS = {
    "steep": truth.spectrum_rows(400, 1e6 * 0.3 ** np.arange(12)),
    "slow": truth.spectrum_rows(400, 1e-6 * 0.8 ** np.arange(16)),
    "step": truth.spectrum_rows(400, [5, 4, 3, *[0.01] * 7]),
}


def learned(rows, layers="*"):
    model = nn.ModuleDict({name: nn.Identity() for name in rows})
    with es.attach(model, layers, FITTED) as tap:
        for name, own in rows.items():
            model[name](own)
    return tap.result(), named_modules(model)


def shares(name):
    return np.cumsum(truth.pca(ROWS[name], FITTED)[0]) / np.trace(truth.covariance(ROWS[name]))


def ranks_of(subspaces):
    return {name: len(subspace.components) for name, subspace in subspaces.items()}


def test_no_other_split_keeps_a_larger_share_whatever_the_scales():
    result, kept = learned(ROWS)[0], [shares(name) for name in ROWS]
    splits = list(itertools.product(range(1, FITTED + 1), repeat=len(ROWS)))
    for total in range(len(ROWS), len(ROWS) * FITTED + 1):
        best = max(
            (split for split in splits if sum(split) == total),
            key=lambda split: sum(own[rank - 1] for own, rank in zip(kept, split, strict=True)),
        )
        assert es.choose_ranks(result, total) == dict(zip(ROWS, best, strict=True))


def test_layers_that_share_an_input_differ_by_one_at_most():
    result, _ = learned(dict.fromkeys("qkv", ROWS["slow"]))
    assert es.choose_ranks(result, 10) == {"q": 4, "k": 3, "v": 3}


def test_a_component_without_variance_gets_no_rank_but_the_first():
    result, modules = learned({"constant": torch.ones(9, 8), "few": ROWS["slow"][:4]})
    assert es.choose_ranks(result, 4) == {"constant": 1, "few": 3}
    assert ranks_of(truncated(result, 1 - 1e-16, modules)) == {"constant": 1, "few": 3}
    with pytest.raises(es.EigenstreamError, match="above the 4 components that hold variance"):
        es.choose_ranks(result, 5)


@pytest.mark.parametrize(
    ("total", "message"),
    [(2, "each of 3 streams"), (19, "above the 18"), (6.0, "not 6.0"), (True, "not True")],
)
def test_a_total_that_cannot_be_met_is_refused(total, message):
    with pytest.raises(es.EigenstreamError, match=message):
        es.choose_ranks(learned(ROWS)[0], total)


def test_a_rank_is_a_count_a_share_or_a_mapping_to_those():
    result, modules = learned(ROWS)
    covering = {name: int(np.searchsorted(shares(name), 0.6)) + 1 for name in ROWS}
    for rank, expected in [
        (None, dict.fromkeys(ROWS, FITTED)),
        (np.int64(2), dict.fromkeys(ROWS, 2)),
        (0.6, covering),
        ({"st*": 2, "step": None, "**": 0.6}, covering | {"steep": 2, "step": FITTED}),
    ]:
        assert ranks_of(truncated(result, rank, modules)) == expected


def test_a_streams_own_name_comes_before_its_modules():
    result, modules = learned({"a": ROWS["slow"]}, ["a", es.Layer("a", on="input")])
    assert ranks_of(truncated(result, {"a": 2}, modules)) == {"a": 2, "a:input": 2}
    assert ranks_of(truncated(result, {"a": 2, "a:input": 3}, modules)) == {"a": 2, "a:input": 3}


@pytest.mark.parametrize(
    ("rank", "message"),
    [
        *((bad, f"'steep': rank {bad!r} is") for bad in (0, -1, 7, 1.0, 2.5, True, "2", np.nan)),
        (0.99, r"'slow': the 6 components fitted hold 0\.7"),
        ({"**": 2, "stop": 1}, "'stop' in rank= matches no stream"),
        ({0: 2}, "0 in rank= matches no stream"),
        ({"st*": 2}, "no key in rank= matches 'slow'"),
    ],
)
def test_a_bad_rank_is_refused_by_name(rank, message):
    result, modules = learned(ROWS)
    with pytest.raises(es.EigenstreamError, match=message):
        truncated(result, rank, modules)
