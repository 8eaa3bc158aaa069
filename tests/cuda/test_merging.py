"""Merging fits that were made on a GPU."""

import numpy as np
import torch

import eigenstream as es
from tests import truth
from tests.months import drifting, labelled, one_hot
from tests.processes import call

MONTHS = drifting(160, 600)[:3]
LABELS = [labelled(month, rows) for month, rows in enumerate(MONTHS)]
WEIGHT, _ = truth.ridge(np.vstack(MONTHS), one_hot(np.concatenate(LABELS)), 2)


def test_estimators_on_several_devices():
    parts = [
        torch.from_numpy(rows).to(to)
        for rows, to in zip(MONTHS, ["cuda", "cpu", "cuda"], strict=True)
    ]
    fits = [es.PCA(4, method="sketch").fit(rows) for rows in parts[:2]]
    pca = es.merge(fits).partial_fit(parts[2])
    assert pca.components_.is_cuda
    assert truth.excess(pca.components_.cpu(), np.vstack(MONTHS)) < 5e-4
    head = es.merge(
        es.MemoryClassifier(ridge=2).fit(*pair) for pair in zip(parts, LABELS, strict=True)
    )
    np.testing.assert_allclose(head.coef_.cpu(), WEIGHT, rtol=0, atol=1e-9)


def test_summaries_from_a_server_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for month, rows in enumerate(MONTHS):
        np.save("rows.npy", rows)
        np.save("labels.npy", LABELS[month])
        call(
            "fit", "rows.npy", "--rank", 4, "--method", "sketch", "--summary", f"{month}.pca"
        ).succeeded()
        call(
            "fit-head", "rows.npy", "--targets", "labels.npy", "--summary", f"{month}.head"
        ).succeeded()
    call("merge", "*.pca", "--out", "out").succeeded()
    assert truth.excess(es.load("out")["data"].components, np.vstack(MONTHS)) < 5e-4
    call("merge", "*.head", "--ridge", 2, "--out", "out").succeeded()
    np.testing.assert_allclose(es.load("out")["data"].weight, WEIGHT, rtol=0, atol=1e-9)
