"""Every module of many architectures: a padded batch must give what its samples give one by one.

A module may be refused instead. The lengths make the batch, the source and the target all of one
size, and a smaller batch has as many samples as there are heads.
"""

import re
from collections import defaultdict

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import eigenstream as es
from tests import architectures as given
from tests import truth
from tests.models import hooks_on

LENGTHS = (5, 3), (2, 5), (3, 2), (4, 4), (5, 5)
TEXT = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = TEXT | {"image_size": 16, "patch_size": 8}
TEXT |= {"vocab_size": given.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TOWERS = {"text_config": TEXT, "vision_config": VISION}
WAVES = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (5, 3)}
WAVES |= {"num_conv_pos_embeddings": 5, "num_conv_pos_embedding_groups": 2}
WAVES |= {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
LATENT = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim"], 8)
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "n_group": 1, "topk_group": 1}
HYBRID = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
CAUSAL, SEQ2SEQ, IMAGE_TEXT = (
    f"AutoModelFor{task}" for task in ("CausalLM", "Seq2SeqLM", "ImageTextToText")
)
# By model type: what makes a sample, the class that builds it, and its own settings.
ARCHITECTURES = {
    "gpt2": (given.text, CAUSAL, {}),
    "llama": (given.text, "AutoModelForSequenceClassification", {"attn_implementation": "eager"}),
    "qwen3": (given.text, CAUSAL, {}),
    "gemma2": (given.text, CAUSAL, {"sliding_window": 3}),
    "opt": (given.text, CAUSAL, {}),
    "bloom": (given.text, CAUSAL, {}),
    "gpt_neox": (given.text, CAUSAL, {}),
    "falcon": (given.text, CAUSAL, {}),
    "bert": (given.text, "AutoModelForSequenceClassification", {}),
    "roberta": (given.text, "AutoModelForMaskedLM", {}),
    "distilbert": (given.text, "AutoModelForSequenceClassification", {}),
    "albert": (given.text, "AutoModel", {}),
    "deberta-v2": (given.text, "AutoModel", {"relative_attention": True, "pos_att_type": ["c2p"]}),
    "modernbert": (given.text, "AutoModel", {}),
    "mpnet": (given.text, "AutoModel", {}),
    "t5": (given.translation, SEQ2SEQ, {}),
    "bart": (given.labelled, SEQ2SEQ, {}),
    "marian": (given.translation, SEQ2SEQ, {"decoder_vocab_size": given.VOCABULARY}),
    "mixtral": (given.text, CAUSAL, {"num_experts_per_tok": 1}),
    "qwen2_moe": (given.text, CAUSAL, {"experts_implementation": "eager"}),
    "deepseek_v3": (given.text, CAUSAL, LATENT | {"first_k_dense_replace": 1}),
    "gpt_oss": (given.text, CAUSAL, {}),
    "switch_transformers": (given.translation, SEQ2SEQ, {"num_sparse_encoder_layers": 1}),
    "mamba": (given.text, CAUSAL, {}),
    "mamba2": (given.text, CAUSAL, {"num_heads": 4, "n_groups": 1, "chunk_size": 4}),
    "jamba": (given.text, CAUSAL, HYBRID),
    "vit": (given.image, "AutoModel", {}),
    "swin": (given.image, "AutoModel", {"depths": [2], "num_heads": [2], "window_size": 2}),
    "resnet": (given.image, "AutoModel", {"hidden_sizes": [8, 12], "depths": [1, 1]}),
    "wav2vec2": (given.waveform, "AutoModel", WAVES),
    "hubert": (given.waveform, "AutoModel", WAVES),
    "whisper": (given.spectrogram, "AutoModelForSpeechSeq2Seq", {"max_source_positions": 12}),
    "clip": (given.caption, "AutoModel", TOWERS),
    "blip": (
        given.caption,
        IMAGE_TEXT,
        TOWERS | {"text_config": TEXT | {"encoder_hidden_size": 16}},
    ),
    "llava": (
        given.image_in_text,
        IMAGE_TEXT,
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": given.IMAGE_TOKEN,
        },
    ),
}


def outputs_alone(model, samples):
    """Each module's first floating-point output, in each of its calls, by plain hooks."""
    seen = defaultdict(list)

    def note(name, output):
        first = next((x for x in tree_leaves(output) if isinstance(x, torch.Tensor)), None)
        if first is not None and first.is_floating_point() and first.ndim:
            seen[name].append(first.clone())

    handles = [
        module.register_forward_hook(lambda _, __, output, name=name: note(name, output))
        for name, module in model.named_modules()
        if name and "parametrizations" not in name  # those give weights
    ]
    for sample in samples:
        model(**sample)
    for handle in handles:
        handle.remove()
    return seen


def watched(model, names, batches):
    """The result for those of the modules that are not refused."""
    while True:
        try:
            with es.attach(model, names, 1) as tap:
                outputs = [model(**batch) for batch in batches]
            return tap.result(), outputs
        except ValueError as error:
            refused = re.search(r"'([^']+)'", str(error))[1]
            assert refused in names
            names = [name for name in names if name != refused]


@torch.no_grad()
def judged(kind):
    """How many modules were right, and how many there are."""
    sample, head, settings = ARCHITECTURES[kind]
    model = given.tiny(kind, head, **settings)
    samples = [sample(*lengths) for lengths in LENGTHS]
    alone = outputs_alone(model, samples)
    batches = [given.padded(samples), given.padded(samples, junk=True)]
    batches += [given.padded(samples[:2]), given.padded(samples[2:], junk=True)]
    result, outputs = watched(model, list(alone), batches)
    assert hooks_on(model) == 0
    assert torch.equal(outputs[0][0], model(**batches[0])[0])
    for name, found in result.items():
        axis = result.layers[name]["axis"]
        rows = torch.cat([each.movedim(axis, -1).reshape(-1, found.width) for each in alone[name]])
        rows = truth.wide(rows.repeat(3, 1))
        assert found.count == len(rows), name
        scale = np.square(rows).sum(1).mean()
        close = {"rtol": 1e-4, "atol": 1e-8 * scale, "err_msg": name}
        np.testing.assert_allclose(found.total_variance, rows.var(0, ddof=1).sum(), **close)
        np.testing.assert_allclose(found.explained_variance, truth.pca(rows, 1)[0], **close)
        np.testing.assert_allclose(found.mean, rows.mean(0), atol=1e-4 * scale**0.5, err_msg=name)
    return len(result), len(alone)


def test_no_module_is_wrong_and_few_are_refused(subtests):
    right = every = 0
    for kind in ARCHITECTURES:
        with subtests.test(kind):
            own, modules = judged(kind)
            right, every = right + own, every + modules
            assert own >= 0.85 * modules
    assert right >= 0.95 * every
    print(f"{right} of {every} modules in {len(ARCHITECTURES)} architectures")
