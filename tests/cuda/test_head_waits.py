"""How often a head makes the host wait for the device. On a card every count is zero."""

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import nn

import eigenstream as es
from eigenstream.core.accumulator import Batch
from eigenstream.core.heads.settings import HeadSettings
from eigenstream.core.heads.softmax.gradient import head_gradient
from eigenstream.core.heads.targets import Classes
from eigenstream.core.linalg.gram_schmidt import orthogonalise
from eigenstream.core.method import Contribution
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.heads import HeadEncoding
from tests import truth
from tests.standin import counts

COUNT, WIDTH, CLASSES, BATCH = 12_000, 20, 4, 150
FEATURES, LABELS = map(torch.from_numpy, truth.blobs(COUNT, WIDTH, CLASSES, noise=1.5))
ORDER = torch.randperm(COUNT, generator=torch.Generator().manual_seed(0))
FEATURES, LABELS = FEATURES[ORDER], LABELS[ORDER]
TARGETS = FEATURES[:, :CLASSES] * FEATURES[:, CLASSES : 2 * CLASSES]
REBUILD = 5  # waits for the batch's check, the eigensolve, the rank, Gram-Schmidt and the loss


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def with_condition(condition):
    return truth.spectrum_rows(1024, np.geomspace(1, condition**-2, 1024))


@pytest.mark.parametrize(
    ("make", "rank", "waits"),
    [
        pytest.param(lambda: normal(1024, 1024), 1024, 1, id="square"),
        pytest.param(lambda: with_condition(1e5), 1024, 1, id="ill-conditioned"),
        pytest.param(lambda: normal(1500, 300) @ normal(300, 1024), 300, 1, id="rank-deficient"),
        pytest.param(
            lambda: normal(40, 1024).repeat(40, 1) + 1e-9 * normal(1600, 1024), 40, 2, id="repeated"
        ),
    ],
)
def test_gram_schmidt(make, rank, waits, launches):
    rows, weight = make(), normal(1024, 3)
    given = rows.cuda(), (rows @ weight).cuda()
    counts.reset()
    done = orthogonalise(*given)
    assert counts.total("wait") <= waits
    assert counts.total("operator") <= 400 * waits
    launches.include("panel_kernel")
    basis = done.basis.cpu()
    np.testing.assert_allclose(basis @ basis.T, np.eye(rank), atol=1e-11)
    np.testing.assert_allclose(rows @ basis.T @ basis, rows, atol=1e-7)
    np.testing.assert_allclose(done.targets.cpu(), basis @ weight, atol=1e-8)
    assert done.picked.tolist() == orthogonalise(rows, rows[:, :0]).picked.tolist()


def steps(layer, correction, features, targets):
    """The waits of each step of the second half, among those that keep the solver and the rest."""
    kept, rebuilt = [], []
    batches = zip(features.cuda().split(BATCH), targets.cuda().split(BATCH), strict=True)
    for index, (rows, wanted) in enumerate(batches):
        layer(rows)
        counts.reset()
        correction.step(wanted)
        if index >= COUNT / BATCH / 2:
            (rebuilt if counts.total("linalg:eigh") else kept).append(counts.total("wait"))
    return kept, rebuilt


def with_ignored_rows():
    """A fifth of the rows, whose features are then never looked at. Also gives the others."""
    ignored = torch.rand(COUNT) < 0.2
    features = FEATURES.masked_fill(ignored[:, None], torch.nan)
    return features, LABELS.masked_fill(ignored, -100), ~ignored


def assert_near_logistic_regression(layer, counted, tolerance):
    best = LogisticRegression(tol=1e-8, max_iter=1000)
    best.fit(truth.wide(FEATURES[counted]), LABELS[counted])
    found = layer(FEATURES.cuda()).softmax(1).detach().cpu().numpy()
    assert np.abs(found - best.predict_proba(truth.wide(FEATURES))).mean() < tolerance


@pytest.mark.parametrize("ignoring", [False, True])
def test_a_step_with_cross_entropy(ignoring):
    features, labels, counted = with_ignored_rows() if ignoring else (FEATURES, LABELS, ORDER)
    layer = nn.Linear(WIDTH, CLASSES).cuda()
    correction = es.MemoryCorrection(layer, ridge=1.0)
    kept, rebuilt = steps(layer, correction, features, labels)
    assert max(kept) <= 1
    assert len(rebuilt) <= 4
    assert max(rebuilt, default=0) <= REBUILD
    assert_near_logistic_regression(layer, counted, 0.02)
    head = correction.result()["data"]
    loss = nn.functional.cross_entropy(head.scores(FEATURES.double()), LABELS)
    assert head.loss == pytest.approx(float(loss), rel=0.2)


def test_a_step_on_an_adapter():
    """Rank 3 is enough for four classes, and the frozen bias is the best one."""
    best = LogisticRegression(tol=1e-8, max_iter=1000).fit(truth.wide(FEATURES), LABELS)
    layer = nn.Linear(WIDTH, CLASSES).cuda().requires_grad_(False)
    layer.bias.copy_(torch.from_numpy(best.intercept_))
    down, up = nn.Linear(WIDTH, 3, bias=False).cuda(), nn.Linear(3, CLASSES, bias=False).cuda()
    correction = es.MemoryCorrection(layer, adapter=(down, up), ridge=1.0)
    kept, rebuilt = steps(layer, correction, FEATURES, LABELS)
    assert max(kept) <= 1
    assert max(rebuilt, default=0) <= REBUILD + 2
    assert_near_logistic_regression(lambda rows: layer(rows) + up(down(rows)), ORDER, 0.02)


@pytest.mark.parametrize("kind", ["labels", "ignored labels", "regression"])
def test_a_step_with_squared_loss(kind):
    features, targets, counted = FEATURES, TARGETS if kind == "regression" else LABELS, ORDER
    if kind == "ignored labels":
        features, targets, counted = with_ignored_rows()
    layer = nn.Linear(WIDTH, CLASSES).cuda()
    correction = es.MemoryCorrection(layer, loss="squared", ridge=1.0)
    kept, rebuilt = steps(layer, correction, features, targets)
    assert max(kept) <= 1
    assert len(rebuilt) <= 23  # 3% more rows each time, until they have doubled
    assert max(rebuilt, default=0) <= REBUILD
    correction.flush()
    wanted = TARGETS if kind == "regression" else torch.eye(CLASSES)[LABELS]
    weight, bias = truth.ridge(FEATURES[counted], wanted[counted], 1.0)
    np.testing.assert_allclose(layer.weight.detach().cpu(), weight, atol=1e-6)
    np.testing.assert_allclose(layer.bias.detach().cpu(), bias, atol=1e-6)


def test_a_step_through_a_server(cuda_server):
    layer = nn.Linear(WIDTH, CLASSES).cuda()
    with es.MemoryCorrection(layer, loss="squared", ridge=1.0, server=cuda_server, job="j") as fix:
        layer(FEATURES[:-BATCH].cuda())
        fix.step(LABELS[:-BATCH].cuda())
        fix.flush()
        layer(FEATURES[-BATCH:].cuda())
        labels = LABELS[-BATCH:].cuda()
        nn.init.zeros_(layer.weight)
        counts.reset()
        fix.step(labels)
        assert counts.total("wait") <= 1
        weight = truth.ridge(FEATURES[:-BATCH], np.eye(CLASSES)[LABELS[:-BATCH]], 1.0)[0]
        np.testing.assert_allclose(layer.weight.detach().cpu(), weight, atol=1e-6)


def spoilt(values, value):
    values = values[:BATCH].clone()
    values[7] = value
    return values


@pytest.mark.parametrize(
    ("targets", "bad", "message"),
    [
        (LABELS, (spoilt(FEATURES, torch.inf), LABELS[:BATCH]), "row 7 holds NaN"),
        (LABELS, (FEATURES[:BATCH], spoilt(LABELS, CLASSES)), "4 outputs"),
        (LABELS, (FEATURES[:BATCH], spoilt(LABELS, -100)[1:]), "4 outputs"),
        (TARGETS, (spoilt(FEATURES, torch.nan), TARGETS[:BATCH]), "row 7 holds NaN"),
        (TARGETS, (FEATURES[:BATCH], spoilt(TARGETS, torch.nan)), "target of row 7"),
    ],
)
def test_the_step_that_brings_bad_input_refuses_it(targets, bad, message):
    def weight_after(refused):
        layer = nn.Linear(WIDTH, CLASSES).cuda()
        correction = es.MemoryCorrection(layer, ridge=1.0)
        for rows in torch.arange(600).split(200):
            if refused:
                layer(refused[0].cuda())
                with pytest.raises(ValueError, match=message):
                    correction.step(refused[1].cuda())
            layer(FEATURES[rows].cuda())
            correction.step(targets[rows].cuda())
        return correction.result()["data"].weight

    np.testing.assert_allclose(weight_after(bad), weight_after(None), atol=1e-12)


def test_a_round_of_a_cross_entropy_fit_takes_two_waits():
    """One is for the curvature's eigensolve, and one to hear whether it has converged."""
    features, labels, waits = FEATURES[:3000].cuda(), LABELS[:3000].cuda(), []
    for passes in (3, 6):
        counts.reset()
        with pytest.warns(ConvergenceWarning):
            es.MemoryClassifier("cross-entropy", ridge=1.0, passes=passes).fit(features, labels)
        waits.append(counts.total("wait"))
    assert waits[1] - waits[0] <= 2 * 3


def test_a_gradient_for_a_server_takes_one_wait():
    """On a stream, the head comes from the wire, and the gradient goes to it."""
    head = es.MemoryClassifier().fit(FEATURES, LABELS).result()["data"]
    features, message, ones = FEATURES.cuda(), pb.Cache(), torch.ones(CLASSES).double()
    counts.reset()
    gradient = head_gradient(head, Batch(features, Classes(head.labels, LABELS)), ones, COUNT)
    HeadEncoding().write_contribution(message, Contribution(gradient=gradient))
    assert counts.total("wait") <= 1
    settings = HeadSettings(WIDTH, loss="cross-entropy")
    found = HeadEncoding().read_contribution(message, settings).gradient
    affine = head.affine().requires_grad_()
    loss = nn.functional.cross_entropy(FEATURES.double() @ affine[:, :-1].T + affine[:, -1], LABELS)
    np.testing.assert_allclose(found.matrix, torch.autograd.grad(loss, affine)[0], atol=1e-5)
    assert float(found.loss) == pytest.approx(loss.item(), rel=1e-5)
