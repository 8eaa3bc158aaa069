"""`Projection` and `MemoryCorrection` in a model that trains on CUDA."""

import copy
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn

import eigenstream as es
from tests import standin, truth
from tests.cuda.moves import MOVES
from tests.processes import torchrun, until
from tests.standin import counts

ROWS = truth.decaying_rows(4096, 300)
FEATURES, LABELS = map(torch.from_numpy, truth.blobs(3000, 70, 5))
WEIGHT, BIAS = truth.ridge(FEATURES, np.eye(5)[LABELS], 1)
UPDATE = "gram_kernel", "inverse_root_kernel", "apply_kernel"


def follows(layer, rows, tolerance=1e-3):
    return layer.sync() and truth.excess(layer.basis.cpu(), rows) < tolerance


def test_a_frozen_projection_and_its_gradient():
    subspace = es.PCA(4).fit(ROWS).subspace_
    rows = ROWS[:64].cuda().requires_grad_()
    rebuilt = es.Projection(subspace, "reconstruct").cuda()(rows)
    rebuilt.sum().backward()
    onto, mean = truth.wide(subspace.components.T @ subspace.components), truth.wide(subspace.mean)
    expected = (truth.wide(ROWS[:64]) - mean) @ onto + mean
    np.testing.assert_allclose(rebuilt.detach().cpu(), expected, atol=1e-5)
    np.testing.assert_allclose(rows.grad.cpu()[0], onto.sum(0), atol=1e-5)


def test_a_projection_can_be_copied_after_encoding_rows_with_a_gradient():
    layer = es.Projection(es.PCA(4).fit(ROWS).subspace_).cuda()
    code = layer.encode(ROWS[:64].cuda().requires_grad_())
    twin = copy.deepcopy(layer)
    assert torch.equal(twin.encode(ROWS[:64].cuda()).values, code.values)


def test_a_live_projection_on_two_ranks(launches):
    torchrun(2, "-m", "tests.cuda.ranks").succeeded()
    launches.include_in_subprocesses(2, "centre_kernel")


@pytest.mark.parametrize(("before", "after"), MOVES)
@pytest.mark.parametrize("options", [{}, {"rule": "plain", "step": 3.0}], ids=["summary", "plain"])
def test_a_live_projection_may_change_device(before, after, options):
    layer = es.Projection.live(300, 4, half_life=1e9, **options)
    for device in (before, after):
        layer.to(device)
        for batch in ROWS.repeat(3, 1).split(1024):
            layer(batch.to(device))
            layer.sync()
        layer(ROWS[:10].to(device))  # so few rows are only held
    assert layer.basis.device == torch.device(after)
    assert truth.excess(layer.basis.cpu(), ROWS) < (0.01 if options else 1e-3)


def test_a_live_basis_on_a_cuda_server(cuda_server, launches):
    layer = es.Projection.live(300, 4, half_life=1e9, server=cuda_server, job="basis").cuda()
    layer(ROWS.cuda())
    until(lambda: follows(layer, ROWS))
    layer.close()
    launches.include("centre_kernel", *UPDATE)


def test_the_plain_rule_on_a_cuda_server(cuda_server, launches):
    rows = truth.spectrum_rows(1024, [1, 1] + [0.01] * 28).float()
    options = {"rule": "plain", "step": 10.0, "server": cuda_server, "job": "basis"}
    layer = es.Projection.live(30, 2, **options).cuda()

    def trained():
        layer(rows.cuda())
        return follows(layer, rows, 0.01)

    until(trained)
    layer.close()
    launches.include("weighted_sum_kernel", *UPDATE)


@pytest.mark.skipif(not standin.active(), reason="only the stand-in counts captures")
def test_a_server_captures_its_update_once_however_many_workers_join(cuda_server):
    options = {"method": "sketch", "half_life": 1e9, "server": cuda_server, "job": "basis"}
    # Each worker's rows outweigh all before them, so the basis shows when it has been counted.
    rows = truth.spectrum_rows(256, [1] + [0.01] * 59).float()
    parts = [4**worker * rows.roll(worker, 1) for worker in range(5)]
    with ExitStack() as stack:
        for joined, part in enumerate(parts, 1):
            layer = es.Projection.live(60, 1, **options).cuda()
            stack.callback(layer.close)
            layer(part.cuda())
            until(lambda: follows(layer, torch.cat(parts[:joined]), 0.05))  # noqa: B023
    assert counts.total("replay") >= len(parts)
    assert counts.total("capture") == 1


def test_a_head_on_a_cuda_server(cuda_server, launches):
    head, options = nn.Linear(70, 5).cuda(), {"server": cuda_server, "job": "head"}
    with es.MemoryCorrection(head, loss="squared", ridge=1.0, **options) as correction:
        head(FEATURES.cuda())
        correction.step(LABELS.cuda())
        correction.flush()
    np.testing.assert_allclose(head.weight.detach().cpu(), WEIGHT, atol=1e-6)
    launches.include("correct_kernel")


def train(head, correction, order, device):
    """Plain SGD, written out, as `torch.optim` takes seconds to import."""
    for rows in order.split(500):
        head.zero_grad()
        labels = LABELS[rows].to(device)
        nn.functional.cross_entropy(head(FEATURES[rows].to(device)), labels).backward()
        with torch.no_grad():
            for parameter in head.parameters():
                parameter -= 0.1 * parameter.grad
        correction.step(labels)


@pytest.mark.usefixtures("tf32")
def test_a_correction_beside_an_optimiser_under_tf32(launches):
    head = nn.Linear(70, 5).cuda()
    with es.MemoryCorrection(head, loss="squared", ridge=1.0) as correction:
        train(head, correction, torch.arange(3000), "cuda")
        correction.flush()
    np.testing.assert_allclose(head.weight.detach().cpu(), WEIGHT, atol=1e-6)
    np.testing.assert_allclose(head.bias.detach().cpu(), BIAS, atol=1e-6)
    launches.include("correct_kernel")


def test_a_correction_under_cross_entropy_matches_the_cpu(launches):
    def weight_on(device):
        head = nn.Linear(70, 5).to(device)
        with es.MemoryCorrection(head, ridge=1.0) as correction:
            train(head, correction, order, device)
        return head.weight.detach().cpu()

    order = torch.randperm(3000)
    np.testing.assert_allclose(weight_on("cuda"), weight_on("cpu"), atol=1e-4)
    launches.include("correct_kernel")


@pytest.mark.parametrize(("before", "after"), MOVES)
def test_a_corrected_head_may_change_device(before, after):
    head = nn.Linear(70, 5)
    with es.MemoryCorrection(head, loss="squared", ridge=1.0) as correction:
        for rows, device in zip(torch.arange(3000).chunk(2), [before, after], strict=True):
            head.to(device)(FEATURES[rows].to(device))
            correction.step(LABELS[rows].to(device))
        correction.flush()
    np.testing.assert_allclose(head.weight.detach().cpu(), WEIGHT, atol=1e-6)
