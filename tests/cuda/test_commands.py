"""The command line, with its workers and its server on CUDA."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import eigenstream as es
from eigenstream.core.errors import LimitError
from eigenstream.server.budget import usable_ram
from eigenstream.server.hub import Hub
from tests import truth
from tests.messages import opening, summary_rule
from tests.processes import ServerProcess, call, run, status_of

ROWS = truth.decaying_rows(8000, 200).numpy()
FEATURES, LABELS = truth.blobs(3000, 20, 4)


@pytest.fixture(autouse=True)
def _files(tmp_path):
    for name, values in {"rows": ROWS, "features": FEATURES, "labels": LABELS}.items():
        np.save(tmp_path / name, values)


def fitted(folder, *arguments):
    call(*arguments, "--out", folder / "out.safetensors").succeeded()
    return es.load(folder / "out.safetensors")["data"]


def fitted_head(folder, server, *flags):
    data = folder / "features.npy", "--targets", folder / "labels.npy"
    return fitted(
        folder, "fit-head", *data, "--ridge", 1, "--workers", 2, "--server", server, *flags
    )


def assert_is_pca(found):
    assert found.count == len(ROWS)
    assert truth.excess(found.components, ROWS) < 5e-4
    measured = truth.variances_along(found.components, ROWS)
    np.testing.assert_allclose(found.explained_variance, measured, rtol=1e-4)
    np.testing.assert_allclose(found.mean, truth.wide(ROWS).mean(0), atol=1e-4)


def test_fit_with_a_sketch(tmp_path, cuda_server, launches):
    flags = "--method", "sketch", "--workers", 2, "--server", cuda_server
    assert_is_pca(fitted(tmp_path, "fit", tmp_path / "rows.npy", "--rank", 4, *flags))
    launches.include_in_subprocesses(2, "centre_kernel")
    launches.include_in_subprocesses(2, "centre_kernel")


def test_fit_exactly(tmp_path, cuda_server):
    flags = "--method", "exact", "--workers", 2, "--server", cuda_server
    assert_is_pca(found := fitted(tmp_path, "fit", tmp_path / "rows.npy", "--rank", 4, *flags))
    assert truth.distance(found.components, truth.pca(ROWS, 4)[1]) < 1e-6


def test_fit_head_with_squared_loss(tmp_path, cuda_server):
    head = fitted_head(tmp_path, cuda_server)
    weight, bias = truth.ridge(FEATURES, np.eye(4)[LABELS], 1)
    np.testing.assert_allclose(head.weight, weight, atol=1e-9)
    np.testing.assert_allclose(head.bias, bias, atol=1e-9)
    assert head.validation_score == pytest.approx(
        (head.predict(FEATURES) == LABELS).mean(), abs=0.03
    )


def test_fit_head_with_cross_entropy(tmp_path, cuda_server):
    def loss(scores):
        return torch.nn.functional.cross_entropy(scores, torch.from_numpy(LABELS))

    head = fitted_head(tmp_path, cuda_server, "--loss", "cross-entropy")
    features = truth.wide(FEATURES)
    best = LogisticRegression(tol=1e-8, max_iter=1000).fit(features, LABELS)
    least = loss(torch.from_numpy(best.decision_function(features)))
    assert loss(head.scores(torch.from_numpy(features))) < 1.001 * least


@pytest.mark.parametrize("device", ["cpu", f"cuda:{torch.cuda.device_count() - 1}"])
def test_a_server_computes_on_the_device_that_it_is_given(tmp_path, device, launches):
    np.save(tmp_path / "labels", FEATURES @ (weight := np.arange(20.0)))
    command = [sys.executable, "-m", "tests.cuda.without_health"]
    with ServerProcess(tmp_path / "state", "--device", device, command=command) as server:
        head = fitted_head(
            tmp_path, server.address, "--memory", "selected", "--ridge", 0, "--workers", 1
        )
        budget = server.status().memory_limit
    np.testing.assert_allclose(head.weight[0], weight, atol=1e-9)
    launches.include_in_subprocesses(int(device != "cpu"), "correct_kernel")
    assert f"computing on {device}," in server.log.read_text()
    if device == "cpu":
        assert budget == usable_ram() // 2
    else:
        assert 0 < budget < torch.cuda.get_device_properties(device).total_memory // 2


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        (f"cuda:{torch.cuda.device_count()}", "no device cuda:.* only cpu, cuda:0"),
        ("cuda:256", "no device cuda:256"),
        ("cuda:-1", "must be cpu, cuda or cuda:N"),
        ("mps", "must be cpu, cuda or cuda:N"),
    ],
)
def test_a_server_refuses_a_device_that_is_not_there(tmp_path, device, cause):
    call("serve", "--device", device, "--state", tmp_path / "state").refused(cause)
    assert not (tmp_path / "state").exists()


def test_a_server_refuses_cuda_where_there_is_none(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    call("serve", "--device", "cuda", "--state", tmp_path / "state").refused("only cpu$")


def test_a_gpu_servers_budget_leaves_out_what_other_programs_hold(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**9, 80 * 10**9))
    hub = Hub(device=torch.device("cuda"))
    assert status_of(hub).memory_limit == 10**9 // 2
    with pytest.raises(LimitError, match="GPU memory"):
        hub.open(opening(method=summary_rule(4096, 64), sites=1, site="s", shards=1024))


def test_a_gpu_server_counts_arriving_messages_against_the_ram():
    hub = Hub(memory=10 * usable_ram(), device=torch.device("cuda"))
    assert 0 < hub.admit_message(usable_ram() // 16) <= usable_ram() // 2
    with pytest.raises(LimitError, match="RAM"):
        hub.admit_message(usable_ram() // 2)


def test_transform_by_a_subspace(tmp_path):
    es.PCA(4, method="exact").fit(ROWS).result().save(basis := tmp_path / "basis.safetensors")
    out = tmp_path / "codes.npy"
    call("transform", basis, tmp_path / "rows.npy", "--whiten", "--out", out).succeeded()
    variances, directions = truth.pca(ROWS, 4)
    codes = (ROWS - truth.wide(ROWS).mean(0)) @ directions.T / variances**0.5
    np.testing.assert_allclose(np.load(out), codes * np.sign(np.load(out)[0] * codes[0]), atol=1e-4)


def test_transform_by_a_head(tmp_path):
    probe = es.MemoryClassifier(ridge=1.0).fit(FEATURES, LABELS)
    probe.result().save(head := tmp_path / "head.safetensors")
    call("transform", head, tmp_path / "features.npy", "--out", tmp_path / "out.npy").succeeded()
    weight, bias = truth.ridge(FEATURES, np.eye(4)[LABELS], 1)
    expected = (FEATURES @ weight.T + bias).argmax(1)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_with_no_c_compiler_fits_are_right_and_warn_once(tmp_path, monkeypatch, launch_log):
    monkeypatch.delenv("CC", raising=False)
    (empty := tmp_path / "empty").mkdir()
    bare = {"PATH": os.fspath(empty), "TRITON_CACHE_DIR": os.fspath(empty)}
    command = [sys.executable, "-m", "tests.cuda.no_compiler"]
    warnings = json.loads(run(command=command, **bare).succeeded().out)
    assert len(warnings) == 1
    assert "C compiler" in warnings[0]
    assert launch_log.read_text() == ""
