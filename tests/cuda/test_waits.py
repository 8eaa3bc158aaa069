"""What a forward asks of the device, once warm. On a card every count is zero."""

import copy
import time

import numpy as np
import pytest
import torch
from torch import nn

import eigenstream as es
from tests import standin, truth
from tests.architectures import needs_transformers_5, tiny
from tests.models import Masked
from tests.processes import status_of
from tests.standin import counts

BATCH, WARM_UP, COUNTED = 8192, 8, 8


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Identity() for _ in range(depth))

    def forward(self, rows, attention_mask):
        for layer in self.layers:
            rows = layer(rows)


def draining_waits():
    return counts.by_line("wait") - counts.by_line("wait:event")


def own_operations():
    found = counts.by_line("operator") + counts.by_line("launch")
    return found.total() - found["elsewhere"]


def steady(width, layers, rank, depth=1, mask_type=torch.long, **options):
    """The tap, the rows that counted, and each layer and batch's operations and eigensolves."""
    spread = torch.arange(1, width + 1)[:, None] ** -0.5
    mixing = torch.linalg.qr(torch.randn(width, width)).Q * spread
    rows = (torch.randn(WARM_UP + COUNTED, 16, BATCH // 16, width) @ mixing).bfloat16()
    masks = torch.arange(BATCH // 16) < torch.randint(300, BATCH // 16, (len(rows), 16, 1))
    model, batches = Stack(depth), list(zip(rows.cuda(), masks.to(mask_type).cuda(), strict=True))
    with es.attach(model, layers, rank, **options) as tap:
        for index, (batch, mask) in enumerate(batches):
            if index == WARM_UP:
                counts.reset()
            model(batch, attention_mask=mask)
        assert draining_waits() == {}
        each = np.array([own_operations(), counts.total("linalg:eigh")]) / depth / COUNTED
    return tap, rows[masks], *each


@pytest.mark.parametrize(("depth", "mask_type"), [(1, torch.long), (3, torch.float32)], ids=str)
def test_attach_with_a_mask(depth, mask_type):
    tap, rows, operations, eigensolves = steady(272, "layers.*", 16, depth, mask_type)
    assert operations <= 40
    assert eigensolves <= 0.2
    found = tap.result()[f"layers.{depth - 1}"]
    assert found.count == len(rows)
    assert truth.excess(found.components, rows) < 1e-4
    np.testing.assert_allclose(found.explained_variance, truth.pca(rows, 16)[0], rtol=2e-3)


@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_twelve_heads_cost_about_as_much_as_one(method):
    layer = es.Layer("layers.0", head_width=48)
    *_, one, _ = steady(48, layer, 4, method=method)
    tap, rows, twelve, _ = steady(12 * 48, layer, 4, method=method)
    assert one <= 40
    assert twelve <= 2 * one
    for found, own in zip(tap.result().values(), rows.split(48, 1), strict=True):
        assert found.count == len(own)
        assert truth.excess(found.components, own) < 1e-3


@pytest.mark.skipif(not standin.active(), reason="only the stand-in counts")
def test_a_wait_in_a_hook_is_for_an_earlier_layer(monkeypatch):
    """Its event is from two hooks before, so the device has those layers to work on."""
    hooks, recorded, lags = [], {}, []
    record, synchronize = torch.cuda.Event.record, torch.cuda.Event.synchronize
    model, rows = Stack(5), truth.decaying_rows(2048, 200).cuda()
    for layer in model.layers:
        layer.register_forward_hook(lambda *_: hooks.append(None))
    with es.attach(model, "layers.*", 4), monkeypatch.context() as patch:
        patch.setattr(
            torch.cuda.Event, "record", lambda *a: (record(*a), recorded.update({a[0]: len(hooks)}))
        )
        for _ in range(3):
            model(rows, None)
        patch.setattr(
            torch.cuda.Event,
            "synchronize",
            lambda event: (synchronize(event), lags.append(len(hooks) - recorded[event])),
        )
        model(rows, None)
    assert lags == [2] * 5


def test_ragged_batches_compile_nothing_again():
    model, rows = Masked(), truth.decaying_rows(4096, 208).bfloat16().cuda()
    with es.attach(model, "layer", 4) as tap:
        for index, count in enumerate(sizes := [2048, 2048, 2048, 1777, 16, 4096, 901, 1, 3333]):
            if index == 3:
                counts.reset()
            model(rows[:count], attention_mask=torch.ones(count, dtype=torch.long).cuda())
    assert counts.total("compile") == 0
    assert draining_waits().keys() <= {"elsewhere"}
    assert tap.counts == {"layer": sum(sizes)}


def test_the_uplink_takes_its_snapshots_on_a_stream_of_its_own(served):
    """The last batch reaches the server although no later hook settles it."""
    (hub, address), model, rows = served, Masked(), truth.decaying_rows(6144, 200)
    with es.attach(model, "layer", 4, server=address, job="job") as tap:
        for batch in rows.split(2048):
            model(batch.cuda())
        counts.reset()
        deadline = time.monotonic() + 60
        while not (jobs := status_of(hub).jobs) or sum(s.rows for s in jobs[0].streams) < 6144:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert draining_waits() == {}
        assert truth.excess(tap.result()["layer"].components, rows) < 1e-4


def test_forwards_may_come_on_any_stream():
    model, rows = Masked(), truth.decaying_rows(8 * 1024, 200)
    streams = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()]
    with es.attach(model, "layer", 4) as tap:
        for index, batch in enumerate(rows.split(1024)):
            with torch.cuda.stream(streams[index % 3]):
                model(batch.cuda())
    with torch.cuda.stream(torch.cuda.Stream()):
        assert truth.excess(tap.result()["layer"].components, rows) < 1e-4


def test_a_forward_that_is_captured_in_a_graph_is_refused():
    model, rows = Masked(), truth.decaying_rows(1024, 200).cuda()
    with es.attach(model, "layer", 4) as tap:
        model(rows)
        with (
            pytest.raises(ValueError, match="CUDA graph"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            model(rows)
    assert tap.counts == {"layer": 1024}


@pytest.mark.parametrize(
    ("width", "batch", "mode"), [(200, 512, "whiten"), (200, 24, "encode"), (60, 512, "whiten")]
)
def test_a_live_projection_waits_twice_a_step(width, batch, mode):
    rows, waits = truth.decaying_rows(10 * batch, width), []
    layer, mask = es.Projection.live(width, 8, mode).cuda(), torch.ones(batch).cuda()
    for step, part in enumerate(rows.cuda().split(batch), 1):
        counts.reset()
        layer(part, mask)
        assert layer.sync() == step
        waits.append(counts.total("wait"))
    assert max(waits[2:]) <= 2
    assert truth.excess(layer.basis.cpu(), rows) < 0.25
    twin = copy.deepcopy(layer)
    for each in (layer, twin):
        each(part, mask)
        each.sync()
    assert torch.equal(twin.basis, layer.basis)


@needs_transformers_5
def test_a_transformers_model_with_a_mask_and_skipped_tokens():
    """Traced calls must not drain the device either, as those of routed rows all are."""
    model, names = tiny("mixtral", experts_implementation="batched_mm"), ["layers.*", "**.act_fn"]
    ids, real = torch.randint(3, 39, (16, 32)), torch.arange(32) < torch.randint(9, 32, (16, 1))
    kept = int((real & (ids != 5))[:, 1:].sum())
    model, ids, real = model.cuda(), ids.cuda(), real.long().cuda()
    for layers, times in (names[:1], 1), (names[1:], 2):
        with es.attach(model, layers, 2, skip_first=1, skip_tokens=[5]) as tap, torch.no_grad():
            for index in range(5):
                if index == 3:
                    counts.reset()
                model(ids, real, use_cache=False)
            own = {line for line in draining_waits() if line != "elsewhere"}
        assert own == set()
        assert set(tap.counts.values()) == {5 * times * kept}


@needs_transformers_5
def test_fused_experts_wait_once_a_forward():
    model = tiny("mixtral", experts_implementation="batched_mm").cuda()
    ids, real = torch.randint(3, 39, (16, 32)).cuda(), (torch.arange(32) < 20).expand(16, -1).cuda()
    with es.attach(model, es.Layer("layers.0.mlp.experts", experts=True), 2) as tap:
        for index in range(4):
            if index == 3:
                counts.reset()
            model(ids, real, use_cache=False)
        assert sum(n for line, n in draining_waits().items() if line != "elsewhere") <= 1
    assert sum(tap.counts.values()) == 4 * 2 * 16 * 20
