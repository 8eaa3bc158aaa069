"""What hooks and tracing do to a model, and the work that they save."""

import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import eigenstream as es
from eigenstream.worker.capture.positions.tracer import Tracer
from tests.architectures import tiny
from tests.batches import batch
from tests.models import Masked, assert_is_pca, learned

pytestmark = pytest.mark.usefixtures("no_gradients")


def test_later_calls_are_not_traced_unless_they_are_larger():
    model, traced = tiny("llama"), []
    with (
        es.attach(model, "layers.0.mlp", 2) as tap,
        mock.patch.object(Tracer, "_follow", autospec=True, side_effect=Tracer._follow) as follow,
    ):
        for lengths in ([9, 3], [4, 7], [5, 2], [9, 8], [2, 12], [11, 3]):
            follow.reset_mock()
            ids, real = batch(lengths)
            model(ids, real.long())
            traced.append(follow.called)
    assert traced == [True, True, False, False, True, False]
    assert tap.counts == {"layers.0.mlp": 75}


def test_threads_that_trace_at_once_leave_no_mode_behind():
    model, batches = tiny("bert"), [batch([n, 2, n + 3]) for n in range(3, 11)]
    with es.attach(model, "encoder.layer.1", 2) as tap, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda given: model(given[0], given[1].long()), batches))
    assert tap.counts == {"encoder.layer.1": sum(int(real.sum()) for _, real in batches)}
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_a_compiled_model_is_compiled_again_after_its_traced_call():
    model, (ids, real), runs = tiny("llama"), batch([3, 9, 5]), []

    def backend(graph, _):
        return lambda *inputs: runs.append(None) or graph(*inputs)

    compiled = torch.compile(model, backend=backend)
    with es.attach(compiled, "norm", 2) as tap:
        for expected in (False, True):
            compiled(ids, real.long(), use_cache=False)
            assert bool(runs) == expected
    assert tap.counts == {"norm": 2 * 17}


def test_a_forward_that_is_replaced_while_attached():
    model, (ids, real) = tiny("llama"), batch([3, 9, 5])
    norm = model.norm
    with es.attach(model, "norm", 2) as tap:
        for replace in (lambda: vars(norm).pop("forward"), lambda: None):
            replace()
            model(ids, real.long())
        inner = model.forward
        model.forward = lambda *args: inner(*args)  # as Accelerate does
        model(ids, real.long())
        assert tap.counts == {"norm": 3 * 17}
        norm.forward = types.MethodType(type(norm).forward, norm)
        with pytest.raises(ValueError, match="forward was replaced"):
            norm(torch.ones(1, 16))


def test_an_earlier_hook_of_the_users_comes_first():
    model, rows = Masked(), torch.randn(30, 4)
    model.layer.register_forward_hook(lambda _, __, output: 3 * output)
    assert_is_pca(learned(model, "layer", lambda: model(rows)), 3 * rows)


def test_selective_checkpointing_does_not_take_a_hooks_products_for_the_models():
    model, rows = (
        nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 9, False)),
        torch.randn(900, 200),
    )
    saving = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(model(rows).square().sum(), model[1].weight)
        with es.attach(model, "0", 2, method="sketch"):
            loss = checkpoint(lambda: model(rows).square(), use_reentrant=False, context_fn=saving)
            (found,) = torch.autograd.grad(loss.sum(), model[1].weight)
    torch.testing.assert_close(found, expected)


def test_a_layer_that_first_runs_late_is_still_followed():
    config, (ids, real) = peft.LoraConfig(target_modules=["v_proj"]), batch([3, 9, 5])
    (model := peft.get_peft_model(tiny("llama"), config)).add_adapter("late", config)
    with es.attach(model, "layers.0.**.lora_A.*", 2) as tap:
        for adapter in ["default"] * 20 + ["late"]:
            model.set_adapter(adapter)
            model(input_ids=ids, attention_mask=real.long())
    assert list(tap.counts.values()) == [20 * 17, 17]


def test_layers_share_an_inputs_work_only_while_they_share_the_input():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 2), nn.Linear(6, 2)

        def forward(self, rows, change=lambda rows: rows):
            self.first(rows)
            self.second(change(rows))

    model, (a, b, c) = Pair(), torch.randn(3, 50, 6)
    with es.attach(model, "*", 2, on="input") as tap:
        model(a)
        assert len({stream.history for stream in tap._streams.values()}) == 1
        model(b.clone(), lambda rows: rows.mul_(3))
        model(c)
    assert_is_pca(tap.result()["first:input"], torch.cat([a, b, c]))
    assert_is_pca(tap.result()["second:input"], torch.cat([a, 3 * b, c]))
