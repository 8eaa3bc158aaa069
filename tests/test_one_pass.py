"""One pass of a sketch over rows in a bad order: the basis, and variances that are not too low."""

import io
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import eigenstream as es
from eigenstream.core.accumulator import Batch
from eigenstream.core.devices import CPU, bytes_in, fast_bfloat16
from eigenstream.core.errors import InputError
from eigenstream.core.method import Contribution
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.link import PROTOCOL
from eigenstream.proto.streams import StreamSpec
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from tests import truth
from tests.messages import exported, opening, summary_rule
from tests.models import Masked

WIDTH, RANK = 384, 8
RULE = summary_rule(WIDTH, RANK)


def topics(count=16, rows=1500, own=48):
    """Each topic has directions of its own, far more in all than a sketch can keep."""
    chance = np.random.default_rng(0)
    spread = np.arange(1, own + 1) ** -0.25
    directions = chance.standard_normal((count, own, WIDTH)) / WIDTH**0.5
    codes = chance.standard_normal((count, rows, own)) * spread
    return torch.from_numpy(codes @ directions + 1).float().flatten(0, 1)


TOPICS = topics()


def assert_unbiased(found, covariance):
    """Without its lost rows, a sketch reads these variances a fifth too low."""
    basis, variances = truth.wide(found.components), truth.wide(found.explained_variance)
    true = basis @ covariance @ basis.T
    errors = variances / np.diag(true) - 1
    assert not found.lower_bounds
    assert np.abs(errors).max() < 0.1
    assert abs(errors.mean()) < 0.05
    assert np.linalg.norm(true / np.sqrt(np.outer(variances, variances)) - np.eye(RANK), 2) < 0.15


def summarised(rows):
    accumulator = RULE.accumulator()
    for batch in rows.split(1000):
        accumulator.add(Batch(batch))
    return accumulator.snapshot()


def push_of(summary, slot="w"):
    request = pb.PushRequest(protocol=PROTOCOL, job="job", slot=slot, epoch=1, sequence=1)
    StreamSpec("data", RULE).write_contribution(request.caches.add(), Contribution(summary))
    return request


@pytest.mark.parametrize("batch", [50, 1000, 24_000])
def test_partial_fit(batch):
    pca = es.PCA(RANK)
    for rows in TOPICS.split(batch):
        pca.partial_fit(rows)
    assert_unbiased(pca.subspace_, truth.covariance(TOPICS))
    assert truth.excess(pca.components_, TOPICS) < 0.02


def test_the_lost_rows_are_what_makes_the_difference():
    found = RULE.solve({"": Contribution(replace(summarised(TOPICS), lost=None))}, None)
    true = truth.variances_along(found.components, TOPICS)
    assert (truth.wide(found.explained_variance) / true).mean() < 0.9


@pytest.mark.parametrize("split", ["2 parts", "24 parts", "4 copies"])
def test_workers_pool_through_a_checkpoint(split, tmp_path):
    """Workers with the same rows draw the same signs, which must not add up."""
    count, kind = int(split.split()[0]), split.split()[1]
    parts = TOPICS.chunk(count) if kind == "parts" else [TOPICS] * count
    with closing(Checkpoints(tmp_path)) as checkpoints:
        (hub := Hub(checkpoints)).open(opening(method=RULE))
        for slot, rows in enumerate(parts):
            hub.push(push_of(summarised(rows), str(slot)))
        hub.save()
    with closing(Checkpoints(tmp_path)) as checkpoints:
        assert_unbiased(exported(Hub(checkpoints))["data"], truth.covariance(TOPICS))


@pytest.mark.parametrize("half_life", [None, 9000])
@pytest.mark.parametrize("heads", [1, 2])
def test_attach_through_saved_states(half_life, heads):
    model, state, layer = Masked(), None, es.Layer("layer", head_width=WIDTH)
    own = [TOPICS, 3 * TOPICS.flip(1)][:heads]
    for part in torch.cat(own, 1).chunk(4):
        with es.attach(model, layer, RANK, half_life=half_life) as tap:
            if state:
                tap.load_state_dict(torch.load(io.BytesIO(state.getvalue()), weights_only=True))
            for batch in part.split(1000):
                model(batch)
        torch.save(tap.state_dict(), state := io.BytesIO())
    weights = np.repeat(0.5 ** (np.arange(24_000, 0, -1000) / (half_life or np.inf)), 1000)
    for found, rows in zip(tap.result().values(), own, strict=True):
        assert found.count == len(rows)
        assert_unbiased(found, np.cov(truth.wide(rows).T, aweights=weights))


def test_small_batches_outlive_a_large_one_that_fades_to_nothing():
    rows, rule = truth.decaying_rows(512 + 16 * 360, 200), summary_rule(200, 8, half_life=128)
    accumulator, weights = rule.accumulator(), []
    for batch in (rows[:512], *rows[512:].split(16)):
        accumulator.fade(16)  # as by another worker's rows
        accumulator.add(Batch(batch, at_once=True))
        weights.append(accumulator.glance().weight)
    np.testing.assert_allclose(weights[100:], 16 / (1 - 0.5**0.25), rtol=1e-3)
    assert accumulator.snapshot().count == len(rows)


def test_a_live_projection_whitens():
    layer = es.Projection.live(WIDTH, RANK, "whiten", half_life=1e9)
    for batch in TOPICS.split(1000):
        layer(batch)
        layer.sync()
    assert np.mean(np.diag(truth.covariance(layer.eval()(TOPICS)))) == pytest.approx(1, abs=0.05)


def test_a_push_from_an_older_worker_gives_lower_bounds():
    (hub := Hub()).open(opening(method=RULE))
    hub.push(push_of(summarised(TOPICS[:12_000]), "new"))
    assert not exported(hub)["data"].lower_bounds
    older = push_of(summarised(TOPICS[12_000:]), "old")
    for field in ("lost", "unbiased"):
        older.caches[0].summary.ClearField(field)
    hub.push(older)
    assert exported(hub)["data"].lower_bounds


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: replace(s, lost=s.lost[:5]), "lost rows has shape"),
        (lambda s: replace(s, lost=s.lost * torch.inf), "lost rows holds NaN or infinity"),
        (lambda s: replace(s, matrix=s.matrix.bfloat16()), "neither float32 nor float64"),
    ],
)
def test_bad_lost_rows_are_refused(change, message):
    (hub := Hub()).open(opening(method=RULE))
    with pytest.raises(InputError, match=message):
        hub.push(push_of(change(summarised(TOPICS[:3000]))))


@pytest.mark.parametrize("batch", [256, 8192])
@pytest.mark.parametrize("kind", ["turning", "growing", "sudden"])
def test_a_change_late_in_a_long_stream(kind, batch):
    """Rounds are long by then, and the test matrix has to notice that it has gone stale."""
    generator, count, late = torch.Generator().manual_seed(0), 131_072, 12_000
    rows = torch.randn(count, 256, generator=generator) * torch.arange(1, 257) ** -0.5
    if kind == "turning":
        angle, first, second = torch.linspace(0, 3, count)[:, None], *rows.chunk(2, 1)
        turned = torch.complex(first, second.flip(1)) * torch.polar(torch.ones(1), angle)
        rows = torch.view_as_real(turned).flatten(1)
    else:
        size = torch.linspace(0, 3, late)[:, None] if kind == "growing" else 1.5
        rows[-late:, -12:] += size * torch.randn(late, 12, generator=generator)
    rows = rows @ torch.linalg.qr(torch.randn(256, 256, generator=generator)).Q
    pca = es.PCA(16)
    for part in rows.split(batch):
        pca.partial_fit(part)
    assert truth.excess(pca.components_, rows) < 5e-4
    along = truth.variances_along(pca.components_, rows)
    np.testing.assert_allclose(pca.explained_variance_, along, rtol=0.02)


def test_a_stream_holds_fourteen_floats_for_each_component_and_channel():
    """And two more where its test matrix cannot be in bfloat16."""
    accumulator, width, held = summary_rule(2048, 64).accumulator(), 2048, []
    generator = torch.Generator().manual_seed(0)
    for _ in range(4):
        mixing = torch.randn(300, width, generator=generator)
        for _ in range(2):
            accumulator.add(Batch(torch.randn(1024, 300, generator=generator) @ mixing))
            held.append(sum(map(bytes_in, vars(accumulator).values())))
    assert 13 < max(held) / 4 / 64 / width - (0 if fast_bfloat16(CPU) else 2) <= 14
