import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from peft import PeftModel
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import T5Config, T5ForConditionalGeneration

import eigenstream as es
from tests import truth
from tests.models import Masked, assert_is_pca, gpt2, hooks_on, recorded, tokens
from tests.processes import free_port, hosted, status_of, until

ROWS = truth.decaying_rows(600, 10)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 3))


def test_padded_batches_give_the_unpadded_result_and_the_same_outputs():
    model, ids, lengths = gpt2(), tokens(4, 30), torch.tensor([30, 2, 5, 17])
    mask = (torch.arange(30) < lengths[:, None]).long()
    before = model(ids, attention_mask=mask).logits
    with es.attach(model, ["h.*.mlp.act", "transformer.h.1"], {"**.act": 4, "h.*": 2}) as tap:
        assert torch.equal(model(ids, attention_mask=mask).logits, before)
    result, block = tap.result(), model.transformer.h[1]
    assert [len(found.components) for found in result.values()] == [4, 4, 2]

    def unpadded():
        return [model(row[None, :length]) for row, length in zip(ids, lengths, strict=True)]

    assert_is_pca(result["transformer.h.1.mlp.act"], recorded(block.mlp.act, unpadded))
    assert_is_pca(result["transformer.h.1"], recorded(block, unpadded))


def test_padding_full_of_nan_is_neither_counted_nor_touched():
    model, rows, mask = Masked(), ROWS[:10].view(2, 5, 10).clone(), torch.ones(2, 5)
    rows[0, 2:], mask[0, 2:] = torch.nan, 0
    with es.attach(model, "layer", 2) as tap:
        model(rows, mask)
    assert_is_pca(tap.result()["layer"], rows[mask > 0])
    assert (tap.dropped, int(rows.isnan().sum())) == ({"layer": 0}, 30)


def test_first_tokens_are_skipped_under_left_padding_and_generation():
    model, ids, mask = gpt2(), tokens(2, 6), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    with es.attach(model, "h.0", 2, skip_first=1) as tap:
        model.generate(ids, attention_mask=mask, min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
    assert tap.counts == {"transformer.h.0": (3 + 5) + 2 * 3}
    with es.attach(model, "h.0", 2, skip_first=2) as tap:
        rows = recorded(model.transformer.h[0], lambda: model(ids))
    assert_is_pca(tap.result()["transformer.h.0"], rows.view(2, 6, -1)[:, 2:].flatten(0, 1))


def test_an_encoder_and_its_decoder_each_follow_their_own_mask():
    model = T5ForConditionalGeneration(
        T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    )
    masks = {"attention_mask": tokens(2, 6) > 10, "decoder_attention_mask": tokens(2, 6) > 30}
    with es.attach(model, ["*.block.0", "lm_head"], 2) as tap:
        model(tokens(2, 6), decoder_input_ids=tokens(2, 6), **masks)
    encoder, decoder = (int(mask.sum()) for mask in masks.values())
    assert list(tap.counts.values()) == [encoder, decoder, decoder]


def test_a_mask_of_ones_own_and_masks_that_do_not_fit():
    model, rows = Masked(), ROWS.view(20, 30, 10)
    with es.attach(model, "layer", 2) as tap:
        with tap.masked(rows[..., 0] > 0.5):
            model(rows, torch.ones(20, 30))
        for mask in (torch.ones(30, 20), torch.ones(20, 29), torch.ones(20, 1, 30, 30)):
            with pytest.raises(ValueError, match="does not fit 'layer'"):
                model(rows, mask)
    assert_is_pca(tap.result()["layer"], ROWS[ROWS[:, 0] > 0.5])


def test_heads_of_a_fused_output_and_apply():
    model, ids = gpt2(), tokens(8, 30)
    fused = es.Layer("h.*.attn.c_attn", parts=(None, "k", "v"), head_width=8)
    with es.attach(model, fused, 8) as tap:
        rows = recorded(model.transformer.h[1].attn.c_attn, lambda: model(ids))
    result, before = tap.result(), model(ids).logits
    assert len(result) == 2 * 2 * 3
    assert_is_pca(result["transformer.h.1.attn.c_attn.v.2"], rows[:, 64:])
    with es.apply(model, result):
        torch.testing.assert_close(model(ids).logits, before)
    with es.apply(model.transformer, result, rank=1):
        assert (model(ids).logits - before).abs().max() > 1e-4
    assert torch.equal(model(ids).logits, before)


def test_apply_spares_first_tokens_but_not_those_that_follow_a_cache():
    model, ids = gpt2(), tokens(8, 30)
    with es.attach(model, "h.0", 2, skip_first=1) as tap:
        before = model(ids).logits
    with es.apply(model, tap.result(), skip_first=1):
        whole, cache = model(ids).logits, model(ids[:, :-1], use_cache=True).past_key_values
        torch.testing.assert_close(model(ids[:, -1:], past_key_values=cache).logits, whole[:, -1:])
    assert torch.equal(whole[:, 0], before[:, 0])
    assert not whole[:, -1].allclose(before[:, -1], atol=1e-3)


def test_convolution_maps_inputs_and_tuple_outputs():
    model = nn.Sequential(
        nn.Conv2d(3, 6, 1), nn.ReLU(), nn.Flatten(), nn.Linear(150, 7), nn.GRU(7, 4)
    )
    images = torch.randn(9, 3, 5, 5)
    with es.attach(model, ["1", es.Layer("3", on="input"), "4"], 2) as tap:
        output, _ = model(images)
    result, maps = tap.result(), model[:2](images).detach()
    assert_is_pca(result["1"], maps.movedim(1, -1).flatten(0, 2))
    assert_is_pca(result["3:input"], maps.flatten(1))
    assert_is_pca(result["4"], output.detach())
    only = es.Result({"1": result["1"]}, result.layers)
    with es.apply(model, only):
        rebuilt = model[:2](images)
    expected = result["1"].inverse_transform(result["1"].transform(maps.movedim(1, -1)))
    torch.testing.assert_close(rebuilt.movedim(1, -1), expected)
    assert rebuilt.requires_grad


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_batch_counts_once_under_checkpointing(reentrant):
    model = mlp()
    with es.attach(model, "*", 2) as tap:
        checkpoint(model, ROWS.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert set(tap.counts.values()) == {600}


def test_autocast_and_inference_mode():
    model = mlp()
    with es.attach(model, "1", 2) as tap:
        with torch.inference_mode(), torch.autocast("cpu"):
            first = recorded(model[1], lambda: model(ROWS[:50]))
        second = recorded(model[1], lambda: model(ROWS[50:]))
    assert_is_pca(tap.result()["1"], torch.cat([first, second]))


def test_a_model_that_was_compiled_before():
    model = torch.compile(plain := mlp(), backend="aot_eager")
    before = model(ROWS)
    with es.attach(model, "1", 2) as tap:
        for _ in range(2):
            assert torch.equal(model(ROWS), before)
    model(ROWS)
    assert_is_pca(tap.result()["1"], plain[:2](ROWS).detach().repeat(2, 1))


@pytest.mark.parametrize("count", [5, 600])
def test_no_activation_is_kept(count):
    model = mlp()
    with es.attach(model, "2", 2), torch.no_grad():
        storage = weakref.ref(model(ROWS[:count]).untyped_storage())
        gc.collect()
        assert storage() is None


def test_non_finite_rows_are_dropped_counted_and_reported_once(caplog):
    model, rows = Masked(), ROWS[:100].clone()
    rows[3, 1], rows[50, 0] = torch.nan, torch.inf
    with es.attach(model, "layer", 2) as tap:
        model(rows)
        assert (tap.counts, tap.dropped) == ({"layer": 98}, {"layer": 2})
        model(rows)
    assert_is_pca(tap.result()["layer"], rows[rows.isfinite().all(1)].repeat(2, 1))
    assert len(caplog.records) == 1


def test_a_row_that_is_not_finite_in_one_head_is_dropped_from_all():
    model, rows = Masked(), torch.cat([ROWS, ROWS.flip(1)], 1)
    rows[7, 0] = torch.nan
    with es.attach(model, es.Layer("layer", head_width=ROWS.shape[1]), 2) as tap:
        model(rows)
    assert tap.dropped == {"layer.0": 1, "layer.1": 1}
    assert_is_pca(tap.result()["layer.1"], torch.cat([ROWS[:7], ROWS[8:]]).flip(1))


def test_heads_whose_saved_states_differ_in_rows_go_on_apart():
    model, layer = Masked(), es.Layer("layer", head_width=ROWS.shape[1])
    states = []
    for count in (100, 300):
        with es.attach(model, layer, 2) as tap:
            model(ROWS[:count].repeat(1, 2))
        states.append(tap.state_dict())
    states[1]["streams"]["layer.0"] = states[0]["streams"]["layer.0"]
    with es.attach(model, layer, 2) as tap:
        tap.load_state_dict(states[1])
        model(ROWS[300:].repeat(1, 2))
    assert_is_pca(tap.result()["layer.0"], torch.cat([ROWS[:100], ROWS[300:]]))
    assert_is_pca(tap.result()["layer.1"], ROWS)


def test_mistakes_are_named_and_an_exception_removes_every_hook():
    model = gpt2()
    with pytest.raises(ValueError, match=r"nearest are transformer.h.\d.mlp.act"):
        es.attach(model, ["h.0", "transformer.h.*.mlp.acts"], 2)
    with pytest.raises(ValueError, match=r"h.0': rank 99 is above"), es.attach(model, "h.0", 99):
        model(tokens(1, 4))
    assert hooks_on(model) == 0
    with es.attach(model, ["h.0", "lm_head"], 2) as tap:
        model.transformer(tokens(1, 4))
    with pytest.raises(es.EigenstreamError, match="'lm_head' never ran"):
        tap.result()
    with pytest.raises(ValueError, match="either axis"), es.attach(model := Masked(), "layer", 2):
        model(torch.ones(2, 3, 4, 5))


@pytest.mark.parametrize("remote", [False, True])
def test_a_saved_state_goes_on_and_counts_nothing_twice(served, remote):
    model, saved = Masked(), io.BytesIO()
    options = {"server": served[1], "job": "job"} if remote else {}
    with es.attach(model, "layer", 2, **options) as tap:
        model(ROWS[:300])
        torch.save(tap.state_dict(), saved)
        model(ROWS[300:400])  # lost in a crash, and read again after it
    with es.attach(model, "layer", 2, **options) as tap:
        tap.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        model(ROWS[300:])
    assert_is_pca(tap.result()["layer"], ROWS)


def test_weight_follows_rows_and_layers_share_messages(served):
    hub, address = served
    fast, slow = mlp(), mlp()
    with (
        es.attach(fast, "*", 2, server=address, job="job") as tap,
        es.attach(slow, "*", 2, server=address, job="job"),
    ):
        slow(ROWS[:500] + 1)
        for row in ROWS[500:]:
            fast(row[None])
            tap.result()
    assert_is_pca(tap.result()["2"], fast(torch.cat([ROWS[:500] + 1, ROWS[500:]])).detach())
    assert status_of(hub).pushes["accepted"] <= 105


def test_under_a_half_life_a_silent_worker_fades_and_a_slow_one_counts(served):
    models, options = (
        [Masked() for _ in range(3)],
        {"server": served[1], "job": "j", "half_life": 600},
    )
    silent, slow, busy = (
        es.attach(model, "layer", 1, worker=name, **options)
        for model, name in zip(models, ["silent", "slow", "busy"], strict=True)
    )
    models[0](ROWS)
    silent.result()
    for _ in range(12):
        models[2](ROWS[:540])
        busy.result()
        models[1](ROWS[540:])
        slow.result()
    weights = {worker.name: worker.weight for worker in status_of(served[0]).jobs[0].workers}
    assert weights["silent"] < 0.001
    assert 0.05 < weights["slow"] < 0.2


def test_a_dead_server_never_stops_the_model_and_a_new_one_is_refilled(caplog):
    model, address = Masked(), f"127.0.0.1:{free_port()}"
    with es.attach(model, "layer", 2, server=address, job="job", timeout=0.1) as tap:
        model(ROWS[:300])
        until(lambda: "carrying on" in caplog.text)
        model(ROWS[300:])
        with pytest.raises(es.EigenstreamError, match="unavailable"):
            tap.result()
        for _ in range(2):  # each starts empty
            with hosted(address=address) as (hub, _):
                until(lambda: [s.rows for job in status_of(hub).jobs for s in job.streams] == [600])
                assert_is_pca(tap.result()["layer"], ROWS)


def test_the_background_thread_leaves_the_models_precision_alone(served):
    model, seen = Masked(), set()
    torch.set_float32_matmul_precision("high")
    try:
        with es.attach(model, "layer", 64, method="sketch", server=served[1], job="job"):
            model(truth.decaying_rows(3000, 1024))
            with mock.patch.object(served[0], "update", return_value=1):  # it is in this process
                while not status_of(served[0]).pushes["accepted"]:
                    seen.add(torch.backends.cuda.matmul.fp32_precision)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {"tf32"}


def test_threads_follow_their_own_masks():
    class Meeting(Masked):
        def forward(self, rows, attention_mask=None):
            together.wait()  # every call has begun before any reaches the layer
            return self.layer(rows)

    def run(part):
        with tap.masked(keep[part]) if part % 2 else nullcontext():
            model(ROWS.view(4, 150, 10)[part], None if part % 2 else keep[part])

    model, together = Meeting(), threading.Barrier(4)
    keep = torch.arange(150) < torch.tensor([[150], [20], [75], [3]])
    with es.attach(model, "layer", 2) as tap, ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))
    assert_is_pca(tap.result()["layer"], ROWS[keep.flatten()])


def test_a_layer_that_the_model_runs_on_another_thread_follows_its_mask():
    class Delegating(Masked):
        def forward(self, rows, attention_mask=None):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.layer, rows).result()

    with es.attach(model := Delegating(), "layer", 2) as tap:
        model(ROWS, torch.arange(600) < 70)
    assert_is_pca(tap.result()["layer"], ROWS[:70])


def test_apply_spares_first_tokens_in_a_compiled_model():
    model, ids = gpt2(), tokens(8, 30)
    with es.attach(model, "h.0", 2, skip_first=1) as tap:
        model(ids)
    compiled = torch.compile(model, backend="eager")
    with es.apply(model, tap.result(), skip_first=1):
        for mask in (torch.ones_like(ids), (torch.arange(30) > 4).expand(8, 30).long()):
            found, expected = (run(ids, attention_mask=mask).logits for run in (compiled, model))
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_model_is_neither_watched_nor_compressed(duplicate):
    model = mlp()
    with es.attach(model, "1", 2) as tap:
        model(ROWS)
        (twin := duplicate(model))(ROWS + 1)
    assert_is_pca(tap.result()["1"], model[:2](ROWS).detach())
    with es.apply(model, tap.result()):
        assert torch.equal(duplicate(model)(ROWS), mlp()(ROWS))
    nn.init.zeros_(twin[0].weight)
    assert torch.equal(twin(ROWS), twin(ROWS + 1))  # it runs on its own weights


def test_a_forking_data_loader_between_pushes(served):
    model = Masked()
    with es.attach(model, "layer", 2, server=served[1], job="job") as tap:
        for part in ROWS.split(200):
            for batch in torch.utils.data.DataLoader(
                part, 50, num_workers=2, multiprocessing_context="fork"
            ):
                model(batch)
            tap.result()
    assert_is_pca(tap.result()["layer"], ROWS)


def test_peft_loads_an_exported_adapter(tmp_path):
    model, ids = gpt2(), tokens(8, 30)
    with es.attach(model, "h.*.mlp.c_*", {"h.0.**": 2, "**": 4}, on="input") as tap:
        before = model(ids).logits
    es.export_lora(result := tap.result(), model, tmp_path)
    adapted = PeftModel.from_pretrained(model, tmp_path, is_trainable=True).eval()
    for name, subspace in result.items():
        layer = model.get_submodule(name.removesuffix(":input"))
        assert torch.equal(layer.lora_A["default"].weight, subspace.components)
        assert layer.scaling["default"] == 1
    assert torch.equal(adapted(ids).logits, before)
