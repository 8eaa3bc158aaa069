"""Which positions count, however a model is called and however its padding is shown."""

from unittest import mock

import peft
import pytest
import torch
from torch import nn

import eigenstream as es
from tests.architectures import needs_transformers_5, tiny
from tests.batches import CROSS_KEYS, batch, check, outputs
from tests.models import Masked, assert_is_pca, hooks_on, learned
from tests.test_architectures import ARCHITECTURES

pytestmark = pytest.mark.usefixtures("no_gradients")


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


def test_a_soft_prompt_is_real():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny("llama", "AutoModelForCausalLM"), config)
    (ids, real), name = batch([3, 9, 5]), "base_model.model.norm"
    check(model, name, lambda: model(ids, real.long()), nn.functional.pad(real, (3, 0), value=True))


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


def test_a_second_sequence_with_a_mask_of_its_own():
    model = tiny("luke", entity_vocab_size=40, entity_emb_size=8)
    (ids, words), (named, entities) = batch([7, 3]), batch([1, 4])
    more = {"entity_ids": named, "entity_attention_mask": entities.long()}
    more["entity_position_ids"] = torch.zeros(2, 4, 2, dtype=torch.long)
    real = torch.cat([words, entities], 1)
    check(model, "encoder.layer.0.intermediate", lambda: model(ids, words.long(), **more), real)
