"""Which positions count, however a model is called and however its padding is shown."""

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
from tests.architectures import needs_transformers_5, tiny
from tests.models import Masked, assert_is_pca, hooks_on, learned, recorded
from tests.test_architectures import ARCHITECTURES

pytestmark = pytest.mark.usefixtures("no_gradients")
CROSS_KEYS = "decoder.block.0.layer.1.EncDecAttention.k"


def batch(lengths, size=None, left=False):
    """Token ids, with the pad id 0 in the padding, and the flags of the real ones."""
    real = torch.arange(size or max(lengths)) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if left else real
    return torch.randint(3, 39, real.shape, generator=torch.Generator().manual_seed(1)) * real, real


def outputs(model, name, run):
    """A module's rows in one call, with the padding still among them."""
    return recorded(model.get_submodule(name), run)


def check(model, name, run, real, watching=None, **options):
    rows = outputs(model, name, run)[real.flatten()]
    assert_is_pca(learned(watching or model, "" if watching else name, run, **options), rows)


def test_a_wrapper_that_calls_forward():
    model, (ids, real) = tiny("bert"), batch([3, 40, 5, 9])
    check(model, "encoder.layer.0.output", lambda: model.forward(ids, real.long()), real)
    assert learned(model, "", lambda: model.forward(ids, real.long())).count == 57


def test_peft_adalora_which_calls_forward():
    model, (ids, real) = tiny("bert"), batch([3, 40, 5, 9])
    config = peft.AdaLoraConfig(
        total_step=9, target_modules=["query"], task_type="FEATURE_EXTRACTION"
    )
    tuned = peft.get_peft_model(model, config).eval()
    name = "base_model.model.encoder.layer.0.output"
    check(tuned, name, lambda: tuned(input_ids=ids, attention_mask=real.long()), real)


def test_a_forward_that_was_looked_up_earlier_is_refused():
    model, (ids, real) = tiny("bert"), batch([3, 6])
    forward = model.forward
    with pytest.raises(ValueError, match="looked up before attach"):
        learned(model, "embeddings", lambda: forward(ids, real.long()))


@pytest.mark.parametrize("part", ["model.layers.1", "model.layers.0.mlp.up_proj", "lm_head"])
def test_only_a_part_is_given(part):
    model, (ids, real) = tiny("llama", "AutoModelForCausalLM"), batch([3, 9, 5])
    check(model, part, lambda: model(ids, real.long()), real, watching=model.get_submodule(part))
    assert hooks_on(model) == 0


def test_a_head_that_is_run_after_a_padded_call_needs_the_mask():
    model, (ids, real) = tiny("llama", "AutoModelForCausalLM"), batch([3, 9, 5])
    with es.attach(model, "lm_head", 2) as tap:
        states = model.model(ids, real.long())[0]
        with pytest.raises(ValueError, match="'lm_head': it ran after the model's call"):
            model.lm_head(states)
        with tap.masked(real):
            rows = model.lm_head(states)[real]
    assert_is_pca(tap.result()["lm_head"], rows)


def test_a_layer_that_is_run_on_its_own_follows_its_4d_mask():
    model, (_, real) = tiny("bert", attn_implementation="eager"), batch([3, 9, 5])
    states, additive = torch.randn(3, 9, 16), torch.where(real, 0, -1e9)[:, None, None]
    check(model, "encoder.layer.0.output", lambda: model.encoder.layer[0](states, additive), real)


@pytest.mark.parametrize(("size", "masked"), [(24, True), (8, True), (8, False)])
def test_cross_attention_beside_self_attention(size, masked):
    model, (ids, source), (answer, target) = tiny("t5"), batch([24, 6, 10]), batch([4, 3, 8], size)
    own = {"decoder_attention_mask": target.long()} if masked else {}
    names = {CROSS_KEYS: source, "decoder.block.0.layer.0.SelfAttention.k": target}

    def run():
        model(ids, source.long(), answer, **own)

    with es.attach(model, list(names), 2) as tap:
        run()
    for name, real in names.items():
        assert_is_pca(tap.result()[name], outputs(model, name, run)[real.flatten()])


def test_one_tensor_as_both_source_and_target():
    model, (ids, source), (_, target) = tiny("t5"), batch([8, 6, 3]), batch([4, 8, 5])
    for name, real in {CROSS_KEYS: source, "decoder.block.1": target}.items():
        check(model, name, lambda: model(ids, source.long(), ids, target.long()), real)


def test_a_decoder_that_is_given_only_labels():
    model, (ids, real) = tiny("llama", "AutoModelForCausalLM"), batch([3, 9, 5])
    labels = ids.masked_fill(~real | (torch.arange(9) < 2), -100)  # a prompt is still real
    check(model, "model.norm", lambda: model(ids, labels=labels), real)


def test_whispers_padded_frames_in_a_forward_and_in_generate():
    model = tiny("whisper", "AutoModelForSpeechSeq2Seq", max_source_positions=12)
    audio, (_, heard), (_, frames) = torch.randn(2, 80, 24), batch([7, 20], 24), batch([4, 10], 12)
    labels, options = batch([3, 3])[0], {"attention_mask": heard.long()}
    for name in ("model.encoder.layers.1.fc1", "model.decoder.layers.0.encoder_attn.k_proj"):
        check(model, name, lambda: model(audio, labels=labels, **options), frames)
    model.generation_config.update(begin_suppress_tokens=None, max_length=4)
    check(model, name, lambda: model.generate(audio, **options), frames)


@needs_transformers_5
def test_each_window_of_a_long_recording_has_its_own_real_frames():
    model = tiny("whisper", "AutoModelForSpeechSeq2Seq", max_source_positions=12)
    settings = {"no_timestamps_token_id": 37, "suppress_tokens": [38, 39], "max_length": 4}
    model.generation_config.update(
        begin_suppress_tokens=None, **settings, allow_custom_entries=True
    )
    audio, heard, windows = torch.randn(2, 80, 60), batch([60, 30])[1].long(), []
    model.model.encoder.conv1.register_forward_pre_hook(lambda _, given: windows.extend(given[0]))
    with (
        es.attach(model, "encoder.layers.0", 2) as tap,
        mock.patch.object(model, "_retrieve_logit_processors", return_value=[]),
    ):
        model.generate(audio, attention_mask=heard, return_timestamps=True)
    frames = [int(window.any(0).sum()) for window in windows]  # Whisper pads a window with zeros
    assert min(frames) < max(frames)
    assert tap.counts == {"model.encoder.layers.0": sum((n + 1) // 2 for n in frames)}


@pytest.mark.parametrize("shown_by", ["position_ids", "a 4-D mask", "cu_seq_lens_q"])
@pytest.mark.parametrize("skipped", [1, 2])
def test_each_packed_document_has_its_first_tokens_skipped(shown_by, skipped):
    model, lengths = tiny("llama"), torch.tensor([17, 1, 29, 18])
    places = torch.cat([torch.arange(n) for n in lengths])[None]
    sees = torch.block_diag(*(torch.ones(n, n) for n in lengths)).tril().bool()
    given = {
        "position_ids": {"position_ids": places},
        "a 4-D mask": {"attention_mask": sees[None, None]},
        "cu_seq_lens_q": {"cu_seq_lens_q": nn.functional.pad(lengths.cumsum(0), (1, 0))},
    }[shown_by]
    ids, later = batch([65])[0], places >= skipped
    check(
        model, "layers.0", lambda: model(ids, use_cache=False, **given), later, skip_first=skipped
    )


def test_tokens_are_chosen_by_id_by_label_and_by_ones_own_mask_together():
    model, (ids, real) = tiny("llama", "AutoModelForCausalLM"), batch([30, 12, 25], left=True)
    labels, own = ids.masked_fill(ids % 3 == 0, -100), torch.arange(30).expand(3, -1) % 4 > 0
    options = {"skip_first": 1, "skip_tokens": [5, 7, 8], "loss_only": True}

    def run():
        model(ids, real.long(), labels=labels)

    with es.attach(model, "layers.1", 2, **options) as tap, tap.masked(own):
        run()
    chosen = (
        (real.cumsum(1) > 1) & (labels != -100) & own & ~torch.isin(ids, torch.tensor([5, 7, 8]))
    )
    rows = outputs(model, "model.layers.1", run)
    assert_is_pca(tap.result()["model.layers.1"], rows[chosen.flatten()])


def test_a_choice_that_the_arguments_cannot_show_is_refused_and_earlier_rows_stay():
    model, (ids, _) = tiny("llama", "AutoModelForCausalLM"), batch([9, 9])
    with es.attach(model, "norm", 2, loss_only=True) as tap:
        model(ids, labels=ids)
        with pytest.raises(ValueError, match=r"^'model.norm': loss_only needs a label"):
            model(ids)
    assert (tap.result()["model.norm"].count, hooks_on(model)) == (18, 0)
    with pytest.raises(ValueError, match="skip_tokens needs token ids"):
        learned(model, "norm", lambda: model(inputs_embeds=torch.ones(1, 3, 16)), skip_tokens=[1])


def test_ones_own_mask_must_say_which_of_two_like_sequences_it_is_for():
    model, (ids, real) = tiny("t5"), batch([6, 2, 4])
    with es.attach(model, [CROSS_KEYS, "decoder.block.0"], 2) as tap:
        with tap.masked(real, "target"):
            model(ids, decoder_input_ids=ids + 1)
        assert tap.counts == {CROSS_KEYS: 18, "decoder.block.0": 12}
        with tap.masked(real), pytest.raises(ValueError, match="both the source and the target"):
            model(ids, decoder_input_ids=ids + 1)


def test_a_pooled_row_stays_though_first_tokens_are_skipped():
    model, (ids, real) = tiny("bert"), batch([3, 9, 5, 2, 6])
    check(model, "pooler", lambda: model(ids, real.long()), real[:, 0], skip_first=1)


def test_a_soft_prompt_is_real():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny("llama", "AutoModelForCausalLM"), config)
    (ids, real), name = batch([3, 9, 5]), "base_model.model.norm"
    check(model, name, lambda: model(ids, real.long()), nn.functional.pad(real, (3, 0), value=True))


def test_skip_first_skips_the_first_real_token_after_a_prefix():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, (ids, real) = (
        peft.get_peft_model(tiny("llama", "AutoModelForCausalLM"), config),
        batch([3, 9]),
    )
    later = real & (torch.arange(9) > 0)
    check(model, "base_model.model.norm", lambda: model(ids, real.long()), later, skip_first=1)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_torchs_own_encoder(batch_first, gradients):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=batch_first)
    model, real = nn.TransformerEncoder(layer, 2).eval(), batch([3, 4, 1, 2])[1]
    states, laid_out = torch.randn(4, 4, 16), real if batch_first else real.T

    def run():
        return model(states, src_key_padding_mask=~real)

    with torch.enable_grad():  # so that it makes no nested tensors
        rows = outputs(model, "layers.1.linear1", run)
    later = real & (torch.arange(4) > 0)
    with torch.set_grad_enabled(gradients):
        assert_is_pca(learned(model, "layers.1.linear1", run), rows[laid_out.flatten()])
        found = learned(model, "layers.1.linear1", run, skip_first=1, mask="src_key_padding_mask")
        assert_is_pca(found, rows[(later if batch_first else later.T).flatten()])


class OwnMask(nn.Module):
    """Makes its mask after its first layer."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 8)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids), src_key_padding_mask=ids == 0))


def test_a_mask_that_the_model_makes_serves_the_layers_after_it():
    model, (ids, real) = OwnMask().eval(), batch([3, 9, 5])
    check(model, "head", lambda: model(ids), real)
    with pytest.raises(ValueError, match="'embed' ran before the model made its mask"):
        learned(model, "embed", lambda: model(ids))


def test_activations_by_head():
    model, (ids, real), name = tiny("qwen3"), batch([3, 12, 5]), "layers.0.self_attn.k_norm"
    rows = outputs(model, name, lambda: model(ids, real.long())).view(3, 12, 2, 8)[real]
    assert_is_pca(learned(model, name, lambda: model(ids, real.long())), rows.flatten(0, 1))
    with es.attach(model, es.Layer(name, head_width=8), 2) as tap:
        model(ids, real.long())
    with es.apply(model, result := tap.result()):
        rebuilt = outputs(model, name, lambda: model(ids, real.long())).view(3, 12, 2, 8)[real]
    for head in range(2):
        assert_is_pca(found := result[f"{name}.{head}"], rows[:, head])
        expected = found.inverse_transform(found.transform(rows[:, head]))
        torch.testing.assert_close(rebuilt[:, head], expected)


def test_heads_that_come_before_time():
    model, (ids, real), name = tiny("gemma3_text"), batch([2, 1]), "layers.0.self_attn.k_norm"
    rows = outputs(model, name, lambda: model(ids, real.long())).view(2, 2, 2, 8)
    with es.attach(model, es.Layer(name, head_width=8), 1) as tap:
        model(ids, real.long())
    assert_is_pca(tap.result()[f"{name}.1"], rows[:, 1][real])
    with pytest.raises(ValueError, match="head_axis="):
        learned(plain := Masked(), es.Layer("layer", head_width=8, axis=-1), lambda: plain(rows))


def test_an_image_projector_beside_a_mask():
    sample, head, settings = ARCHITECTURES["llava"]
    model, given = tiny("llava", head, **settings), sample(5, 0)
    name, every = "model.multi_modal_projector.linear_2", torch.ones(4, dtype=torch.bool)
    check(model, name, lambda: model(**given), every, skip_first=1, skip_tokens=[39])
    ids = nn.functional.pad(given["input_ids"], (0, 2))  # its pad id is in its text's configuration
    given |= {"input_ids": ids, "attention_mask": None, "labels": ids.where(ids > 0, -100)}
    check(model, "lm_head", lambda: model(**given), ids > 0)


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


def test_apply_follows_how_the_rows_were_chosen(tmp_path):
    model, (ids, real) = tiny("llama"), batch([9, 9, 9])
    with es.attach(model, "norm", 2, skip_first=1, skip_tokens=[int(ids[0, 4])]) as tap:
        before = model(ids)[0]
    tap.result().save(tmp_path / "result")
    result, spared = es.load(tmp_path / "result"), (ids == ids[0, 4]) | (real.cumsum(1) == 1)
    rebuilt = result["norm"].inverse_transform(result["norm"].transform(before))
    with es.apply(model, result):
        torch.testing.assert_close(model(ids)[0], before.where(spared[..., None], rebuilt))
    with es.apply(model, result, skip_first=0, skip_tokens=()):
        torch.testing.assert_close(model(ids)[0], rebuilt)


@pytest.mark.parametrize("reentrant", [True, False])
def test_apply_gives_the_same_gradients_under_checkpointing_of_two_forwards(reentrant):
    class Checkpointed(Masked):
        def forward(self, rows, attention_mask, again):
            def block(rows):
                return self.layer(rows.sin()).tanh()

            return checkpoint(block, rows, use_reentrant=reentrant) if again else block(rows)

    model, rows = Checkpointed(), torch.randn(3, 9, 6)
    masks = [batch(lengths, left=True)[1] for lengths in ([3, 9, 5], [9, 2, 7])]
    with es.attach(model, "layer", 2, skip_first=1) as tap:
        model(rows, masks[0], False)
    gradients = []
    with es.apply(model, tap.result()), torch.enable_grad():
        for again in (False, True):
            own = rows.clone().requires_grad_()
            first, second = (model(own, real, again) for real in masks)
            (first + 2 * second).sum().backward()
            gradients.append(own.grad)
    torch.testing.assert_close(*gradients)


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


def test_a_second_sequence_with_a_mask_of_its_own():
    model = tiny("luke", entity_vocab_size=40, entity_emb_size=8)
    (ids, words), (named, entities) = batch([7, 3]), batch([1, 4])
    more = {"entity_ids": named, "entity_attention_mask": entities.long()}
    more["entity_position_ids"] = torch.zeros(2, 4, 2, dtype=torch.long)
    real = torch.cat([words, entities], 1)
    check(model, "encoder.layer.0.intermediate", lambda: model(ids, words.long(), **more), real)


def test_a_layer_that_first_runs_late_is_still_followed():
    config, (ids, real) = peft.LoraConfig(target_modules=["v_proj"]), batch([3, 9, 5])
    (model := peft.get_peft_model(tiny("llama"), config)).add_adapter("late", config)
    with es.attach(model, "layers.0.**.lora_A.*", 2) as tap:
        for adapter in ["default"] * 20 + ["late"]:
            model.set_adapter(adapter)
            model(input_ids=ids, attention_mask=real.long())
    assert list(tap.counts.values()) == [20 * 17, 17]


def test_a_peft_model_and_its_base_share_globs_and_results():
    base, (ids, _) = tiny("llama", "AutoModelForCausalLM"), batch([9, 9])
    tuned = peft.get_peft_model(tiny("llama", "AutoModelForCausalLM"), peft.LoraConfig())
    found = []
    for fitted, used in ((tuned, base), (base, tuned)):
        with es.attach(fitted, "layers.*.mlp", 2) as tap:
            before = fitted(input_ids=ids).logits
        with es.apply(used, tap.result(), rank={"layers.0.mlp": 1, "**": 2}):
            found.append(used(input_ids=ids).logits)
    torch.testing.assert_close(*found)
    assert not found[0].allclose(before)


def test_a_share_of_the_variance():
    rows = torch.randn(900, 600) * torch.arange(1, 601) ** -0.3
    shares = torch.linalg.eigvalsh(rows.double().T.cov()).flip(0).cumsum(0)
    needed = int((shares < 0.9 * shares[-1]).sum()) + 1
    for cap, rank in ((None, needed), (7, 7)):
        with es.attach(model := Masked(), "layer", 0.9, max_rank=cap) as tap:
            model(rows)
        assert len(tap.result()["layer"].components) == rank
    assert needed > 256
    with pytest.raises(ValueError, match="needs max_rank"), es.attach(model, "layer", 0.9):
        model(torch.ones(1, 5000))
    with pytest.raises(ValueError, match=r"not 2\.5"):
        es.attach(model, "layer", 2.5)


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


def test_workers_that_choose_other_rows_cannot_share_a_job(served):
    options, rows = {"server": served[1], "job": "job", "timeout": 5}, torch.randn(4, 9, 6)
    learned(model := Masked(), "layer", lambda: model(rows), skip_first=1, **options)
    with pytest.raises(es.EigenstreamError, match="skip_first"):
        learned(model, "layer", lambda: model(rows), **options)
