"""The user's process is left alone: its precision, its compiled code and its modules."""

import copy
import inspect
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import eigenstream as es
from eigenstream.core.linalg import products
from tests import truth

ROWS = truth.decaying_rows(3000, 200)
LABELS = ROWS[:, :3].argmax(1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.act, self.down = nn.Linear(200, 20), nn.Tanh(), nn.Linear(20, 3)

    def forward(self, rows):
        return self.down(self.act(self.up(rows)))


class AtEachOperator(TorchDispatchMode):
    def __init__(self, look):
        super().__init__()
        self.look = look

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.look(operator, args)
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def medium_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def every_kind_of_work():
    for method in ("sketch", "auto"):
        pca = es.PCA(40, method=method).fit(ROWS).partial_fit(ROWS)
        pca.inverse_transform(pca.transform(ROWS))
    es.MemoryClassifier("cross-entropy", passes=2).fit(ROWS, LABELS).predict(ROWS)
    with es.attach(model := nn.Sequential(nn.Identity()), "0", 4) as tap:
        model(ROWS)
    tap.result()


@pytest.mark.usefixtures("medium_precision")
def test_no_operator_sees_another_precision_than_the_users():
    seen, backends = set(), torch.backends

    def look(*_):
        seen.add((backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision))

    with AtEachOperator(look):
        every_kind_of_work()
    assert seen == {("tf32", "bf16")}


@pytest.mark.usefixtures("medium_precision")
def test_a_precision_that_another_thread_sets_during_a_call_stays():
    other = threading.Thread(target=torch.set_float32_matmul_precision, args=["highest"])

    def look(operator, _):
        if "eigh" in str(operator) and other.ident is None:
            other.start()
            other.join()

    with AtEachOperator(look):
        es.PCA(4).fit(ROWS)
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.usefixtures("medium_precision")
def test_a_processor_that_would_round_gets_no_float32_product(monkeypatch):
    monkeypatch.setattr(products, "cpu_has", lambda feature: True)
    types, names = set(), {"mm", "addmm", "addmm_", "bmm", "mv", "addmv", "_linear_pointwise"}

    def look(operator, args):
        if operator.overloadpacket.__name__ in names:
            types.add(args[0].dtype)

    with AtEachOperator(look):
        every_kind_of_work()
    assert torch.float64 in types
    assert torch.float32 not in types


@pytest.fixture
def compiled():
    """Compiles a callable, and counts the graphs that are made for it."""
    torch.compiler.reset()

    def compile_counting(model):
        graphs = []
        return torch.compile(model, backend=lambda g, _: graphs.append(g) or g.forward), graphs

    return compile_counting


def test_hooks_that_come_and_go_cost_no_model_its_compiled_code(compiled):
    models = Block(), Block(), nn.Sequential(nn.Linear(200, 2), nn.ReLU())
    runs = [compiled(model) for model in models]

    def graphs_after_running():
        for run, _ in runs:
            run(ROWS)
        return [len(graphs) for _, graphs in runs]

    before, counts = graphs_after_running(), []
    for _ in range(12):  # more than torch's limit of compilations for a function
        with es.attach(runs[0][0], "act", 2) as tap:
            counts.append(graphs_after_running())
        assert tap.counts == {"act": len(ROWS)}
        counts.append(graphs_after_running())
    assert counts == [[counts[0][0], *before[1:]]] * 24


def test_compiled_code_notices_every_hook(compiled):
    """The code comes from a twin with no hooks, and then from this model with fewer."""
    model, twin = Block().requires_grad_(False), Block().requires_grad_(False)
    step, _ = compiled(lambda block: block(ROWS).sum())
    with es.attach(model, "up", 2) as first:
        step(twin)
        step(model)
        with es.attach(model, "up", 2, on="input") as second:
            step(model)
    step(model)
    assert (first.counts, second.counts) == ({"up": 2 * len(ROWS)}, {"up:input": len(ROWS)})
    with es.apply(model, first.result(), rank=1):
        np.testing.assert_allclose(step(model).item(), model(ROWS).sum().item(), rtol=1e-5)
        assert not step(model).allclose(step(twin), rtol=1e-4)
    assert torch.equal(step(model), step(twin))
    with es.MemoryCorrection(model.down) as correction:
        step(model)
        correction.step(LABELS)
    assert correction.result()["data"].count == len(ROWS)


@pytest.mark.parametrize("patched", [False, True])
def test_modules_are_as_they_were_whichever_tap_leaves_first(patched):
    model = Block()
    if patched:  # as Accelerate does to spread a model over devices
        model.up.forward = partial(nn.Linear.forward, model.up)
    before, signature = (
        [copy.copy(vars(m)) for m in model.modules()],
        inspect.signature(model.forward),
    )
    taps = [es.attach(model, "up", 2) for _ in range(2)]
    assert inspect.signature(model.forward) == signature
    for tap in taps:
        model(ROWS)
        tap.close()
    assert [tap.counts["up"] for tap in taps] == [len(ROWS), 2 * len(ROWS)]
    assert [vars(module).get("forward") for module in model.modules()] == [
        attributes.get("forward") for attributes in before
    ]
