"""Exact counts through the libraries that people run models with."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import eigenstream as es
from tests.architectures import needs_transformers_5, tiny
from tests.batches import CROSS_KEYS, batch
from tests.models import WORDS, assert_is_pca, hooks_on, learned, recorded

TEXTS = [" ".join(WORDS[n : 2 * n]) for n in (3, 17, 5, 9, 4, 12)]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS[:40])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = {"pad_token": "w0", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)


@torch.no_grad()
def rows_of_texts(model, name):
    each = [tokenizer()(text, return_tensors="pt") for text in TEXTS]
    return recorded(model.get_submodule(name), lambda: [model(**given) for given in each])


def test_sentence_transformers_encode(tmp_path):
    library, model, name = (
        pytest.importorskip("sentence_transformers"),
        tiny("bert"),
        "encoder.layer.1",
    )
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    encoder, rows = library.SentenceTransformer(str(tmp_path)), rows_of_texts(model, name)
    assert len(rows) == 50
    for given, layer in ((encoder, name), (encoder[0].auto_model, name)):
        assert_is_pca(learned(given, layer, lambda: encoder.encode(TEXTS, batch_size=4)), rows)
    pooled = es.Layer("1", index="sentence_embedding")
    found = learned(encoder, pooled, lambda: encoder.encode(TEXTS, batch_size=4))
    assert_is_pca(found, encoder.encode(TEXTS))


def test_a_pipeline():
    model, name = tiny("distilbert", "AutoModelForSequenceClassification"), "distilbert.transformer"
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer())
    found = learned(model, name, lambda: pipeline(TEXTS, batch_size=4))
    assert_is_pca(found, rows_of_texts(model, name))


def alone(ids, real):
    return [(own[flags][None], flags[flags][None]) for own, flags in zip(ids, real, strict=True)]


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"cache_implementation": "static"}),
        ("llama", {"attn_implementation": "eager"}, {"cache_implementation": "static"}),
        ("llama", {}, {"use_cache": False}),
        ("mistral", {"sliding_window": 4}, {}),
        ("mistral", {"sliding_window": 4}, {"cache_implementation": "static"}),
        ("gemma2", {"sliding_window": 4}, {"cache_implementation": "static"}),
        pytest.param("mamba", {}, {}, marks=needs_transformers_5),
        pytest.param("bloom", {}, {"cache_implementation": "static"}, marks=needs_transformers_5),
    ],
    ids=str,
)
@pytest.mark.parametrize("skipped", [0, 2])
def test_generate_counts_each_sample_as_if_it_were_alone(kind, settings, options, skipped):
    model, (ids, real) = tiny(kind, "AutoModelForCausalLM", **settings), batch([4, 6, 1], left=True)

    def generate(ids, real, end=None):
        stops = {"max_new_tokens": 6, "eos_token_id": end, "suppress_tokens": [0]}
        return model.generate(ids, attention_mask=real.long(), **stops, **options)

    block = f"{model.base_model_prefix}.{'h' if kind == 'bloom' else 'layers'}.1"
    end = int(generate(ids, real)[0, 7])
    with es.attach(model, [block, "lm_head"], 2, skip_first=skipped) as tap:
        assert (generate(ids, real, end)[0, -1] == 0).all()
    layer, head = tap.result().values()
    counts, rows = 0, []
    for sample in alone(ids, real):
        calls = []
        note = model.get_submodule(block).register_forward_hook
        with note(
            lambda _, __, out, calls=calls: calls.append(out[0] if out[0].ndim == 2 else out[0][0])
        ):
            steps = generate(*sample, end).shape[1] - sample[0].shape[1]
        places = torch.arange(sample[0].shape[1] + steps - 1)
        counts += int((places[-steps:] >= skipped).sum())
        again = options.get("use_cache") is False
        rows += [each[skipped:] for each in (calls if again else [torch.cat(calls)])]
    assert_is_pca(layer, torch.cat(rows), 1e-3)
    assert head.count == counts
    assert hooks_on(model) == 0


def test_beam_search_counts_each_samples_beams_until_its_own_search_is_over():
    model, (ids, real) = tiny("llama", "AutoModelForCausalLM"), batch([4, 6, 1], left=True)
    options = {"num_beams": 2, "max_new_tokens": 9, "early_stopping": True, "pad_token_id": 0}
    options["eos_token_id"] = list(range(2, 8))

    def generate(*samples):
        return [
            model.generate(own, attention_mask=flags.long(), **options) for own, flags in samples
        ]

    rows = recorded(model.model.norm, lambda: generate(*alone(ids, real)))
    assert len(rows) < len(recorded(model.model.norm, lambda: generate((ids, real)))) - 2 * 7
    assert_is_pca(learned(model, "norm", lambda: generate((ids, real))), rows, 1e-3)


def test_ones_own_mask_in_generate_covers_the_whole_text():
    model, (ids, real) = tiny("llama", "AutoModelForCausalLM"), batch([4, 6], left=True)
    options = {"attention_mask": real.long(), "min_new_tokens": 5, "max_new_tokens": 5}
    with es.attach(model, "norm", 2) as tap:
        with tap.masked((torch.arange(11) >= 7).expand(2, -1)):
            model.generate(ids, **options)
        assert tap.counts == {"model.norm": 2 * 3}
        with tap.masked(real), pytest.raises(ValueError, match=r"shape \(2, 6\) does not fit"):
            model.generate(ids, **options)


def test_any_stopping_criterion_ends_a_sample_and_the_next_forward_starts_afresh():
    model, (ids, real) = tiny("t5", "AutoModelForSeq2SeqLM"), batch([4, 6, 5])

    def stop(tokens, _):
        return torch.tensor([2, 5, 3]) <= tokens.shape[1]

    options = {"stopping_criteria": [stop], "decoder_start_token_id": 0, "suppress_tokens": [2]}
    with es.attach(model, ["decoder.block.1", CROSS_KEYS, "encoder.block.1"], 2) as tap:
        model.generate(ids, attention_mask=real.long(), max_new_tokens=9, **options)
        assert sorted(tap.counts.values()) == [1 + 4 + 2, 15, 15]
        model(ids, real.long(), ids[:, :1])
    assert tap.counts["decoder.block.1"] == 7 + 3


@pytest.mark.parametrize("training_only", [True, False])
def test_a_trainer_with_packing_and_evaluation(tmp_path, training_only):
    model = tiny("llama", "AutoModelForCausalLM")
    documents = [{"input_ids": tokenizer()(text).input_ids} for text in TEXTS]
    arguments = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=2,
        per_device_train_batch_size=3,
        eval_strategy="epoch",
        gradient_checkpointing=True,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    packer = transformers.DataCollatorWithFlattening()
    trainer = transformers.Trainer(model, arguments, packer, documents, documents[:2])
    found = learned(model, "layers.1.mlp", trainer.train, skip_first=1, training_only=training_only)
    assert found.count == 2 * (50 - 6) + (0 if training_only else 2 * (20 - 2))
