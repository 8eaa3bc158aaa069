"""`fit --model`, against each sequence run alone through the model."""

import gzip
import json
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import eigenstream as es
from eigenstream.launch import cli, cluster
from tests import truth
from tests.architectures import needs_transformers_5
from tests.models import WORDS, gpt2, recorded, save_gpt2, tokens
from tests.processes import call, run

DOCUMENTS = [tokens(3 + seed % 50, seed=seed) for seed in range(200)]
FEW = [document.tolist() for document in DOCUMENTS[:20]]
FLAGS = "fit", "--model", "model", "--rank", 3, "--out", "out"
PAD, BOS, EOS = 50, 51, 52
SIZES = {"vocab_size": 53, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 24, "max_position_embeddings": 64, "pad_token_id": PAD}
T5 = {"vocab_size": 53, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
T5 |= {"pad_token_id": PAD, "decoder_start_token_id": PAD}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    write_records("text.jsonl", [{"text": words(document)} for document in FEW])


def words(ids):
    return " ".join(WORDS[token] for token in ids)


def write_records(name, records):
    Path(name).write_text("\n".join(map(json.dumps, records)))


def save(model, markers="$A", **more):
    """With a tokenizer that puts those markers around each text."""
    model.save_pretrained("model")
    vocabulary = {word: i for i, word in enumerate([*WORDS, "<pad>", "<s>", "</s>"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    known = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing(markers, special_tokens=known)
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named, **more).save_pretrained("model")
    return model.eval()


def edit_weights(edit):
    weights = safetensors.torch.load_file(path := "model/model.safetensors")
    edited = edit({key: value.clone() for key, value in weights.items()})
    safetensors.torch.save_file(edited, path, {"format": "pt"})


def fit(layer, *flags, text="text.jsonl"):
    return call(*FLAGS, "--text", text, "--layers", layer, *flags)


def alone(model, layer, sequences):
    module = model.get_submodule(layer)
    return recorded(module, lambda: [model(torch.as_tensor(ids)[None]) for ids in sequences])


def assert_fitted(stream, rows):
    subspace = es.load("out")[stream]
    assert subspace.count == len(rows)
    np.testing.assert_allclose(subspace.explained_variance, truth.pca(rows, 3)[0], rtol=1e-4)
    np.testing.assert_allclose(subspace.mean, truth.wide(rows).mean(0), atol=1e-5)


def test_workers_read_a_mixed_folder_once_without_its_readme():
    save_gpt2("model")
    records = [{"text": words(document)} for document in DOCUMENTS]
    write_records("text.jsonl", records[:120])
    Path("corpus").mkdir()
    Path("corpus/a.jsonl.gz").write_bytes(gzip.compress(Path("text.jsonl").read_bytes()))
    pq.write_table(pa.Table.from_pylist(records[120:]), "corpus/b.parquet")
    Path("corpus/README.md").write_text("w1 w2 w3")
    flags = "--on", "input", "--workers", 2, "--seq-len", 32
    run(*FLAGS, "--text", "corpus", "--layers", "h.*.mlp.c_proj", *flags).succeeded()
    model, pieces = gpt2(), [piece for document in DOCUMENTS for piece in document.split(32)]
    assert_fitted("h.1.mlp.c_proj:input", alone(model, "transformer.h.1.mlp.act", pieces))
    before = model(pieces[9][None]).logits
    with es.apply(model, es.load("out")):
        assert not model(pieces[9][None]).logits.allclose(before)


def test_a_token_budget_over_plain_text():
    save_gpt2("model")
    Path("text.txt").write_text("\n".join(map(words, DOCUMENTS)))
    flags = "--max-tokens", 1000, "--skip-first", 1, "--dtype", "bfloat16", "--seq-len", 32
    fit("h.0", *flags, text="text.txt").succeeded()
    assert es.load("out")["h.0"].count == 1000 - 32


def test_chats_go_through_the_template_with_one_bos():
    turn = "{{ {'user': 'w1', 'assistant': 'w2'}[m.role] + ' ' + m.content }} </s> "
    template = "{{ bos_token }} {% for m in messages %}" + turn + "{% endfor %}"
    model = save(hf.LlamaModel(hf.LlamaConfig(**SIZES)), "<s> $A", chat_template=template)
    pairs = list(zip(FEW[:10], FEW[10:], strict=True))
    chats = [
        [{"role": "user", "content": words(asked)}, {"role": "assistant", "content": words(said)}]
        for asked, said in pairs
    ]
    write_records("text.jsonl", [{"messages": chat} for chat in chats])
    fit("layers.1", "--seq-len", 30).succeeded()
    whole = [[1, *asked, EOS, 2, *said, EOS] for asked, said in pairs]
    pieces = [[BOS, *ids[first : first + 29]] for ids in whole for first in range(0, len(ids), 29)]
    assert len(pieces) > len(whole)
    assert_fitted("layers.1", alone(model, "layers.1", pieces))
    write_records("text.jsonl", [{"messages": [{"role": "critic", "content": "w1"}]}])
    fit("layers.1").refused("text.jsonl: line 1 does not suit the chat template")
    Path("model/chat_template.jinja").unlink()
    fit("layers.1").refused("line 1 holds messages, but the model has no chat template")


def test_a_sentence_transformer_is_fitted_on_what_encode_sees():
    library = pytest.importorskip("sentence_transformers")
    save(hf.BertModel(hf.BertConfig(**SIZES)), "<s> $A </s>")
    prompts = {"query": "w1 w2 ", "document": "w3 "}
    model = library.SentenceTransformer("model", prompts=prompts, default_prompt_name="document")
    model.save("encoder", create_model_card=False)
    layer = model[0].auto_model.encoder.layer[1]
    for flags, name in ((), None), (("--prompt-name", "query"), "query"):
        fit("encoder.layer.1", "--model", "encoder", *flags).succeeded()
        encode = [words(ids) for ids in FEW], name
        rows = recorded(layer, lambda given=encode: model.encode(*given, batch_size=1))
        assert_fitted("encoder.layer.1", rows)
    fit("pooler", "--model", "encoder", "--prompt-name", "x").refused("named 'x'; it has .*query")


def test_an_older_sentence_transformer_has_its_length_and_case_in_a_subfolder():
    model = save(hf.BertModel(hf.BertConfig(**SIZES)), "<s> $A </s>")
    Path("encoder").mkdir()
    own = Path("model").rename("encoder/0_Transformer") / "sentence_bert_config.json"
    own.write_text('{"max_seq_length": 12, "do_lower_case": true}')
    module = {"path": "0_Transformer", "type": "sentence_transformers.models.Transformer"}
    write_records("encoder/modules.json", [[module]])
    write_records("text.jsonl", [words(ids).upper() for ids in FEW])
    fit("encoder.layer.1", "--model", "encoder", "--prompt", "w7 ").succeeded()
    pieces = [[BOS, 7, *ids[i : i + 9], EOS] for ids in FEW for i in range(0, len(ids), 9)]
    assert_fitted("encoder.layer.1", alone(model, "encoder.layer.1", pieces))
    own.write_text('{"modality_config": {"message": {}}}')
    fit("pooler", "--model", "encoder").refused("turns text into messages, which fit cannot")


@pytest.mark.parametrize("family", ["t5", "mbart"])
def test_an_encoder_reads_the_text_and_its_decoder_the_target(family):
    if family == "t5":
        config, keys = hf.T5Config(**T5), "decoder.block.1.layer.1.EncDecAttention.k"
    else:  # its decoder begins with the target's last token
        sizes = {"ffn_dim": 24, "layers": 2, "attention_heads": 2}
        both = {f"{side}_{n}": size for side in ("encoder", "decoder") for n, size in sizes.items()}
        config = hf.MBartConfig(vocab_size=53, d_model=16, pad_token_id=PAD, **both)
        keys = "decoder.layers.1.encoder_attn.k_proj"
    model = save(hf.AutoModelForSeq2SeqLM.from_config(config), "$A </s>")
    pairs = list(zip(FEW, FEW[::-1], strict=True))
    write_records("text.jsonl", [{"text": words(a), "summary": words(b)} for a, b in pairs])

    def rows(layer):
        def marked(ids):
            return torch.tensor([[*ids[:15], EOS]])

        module = model.base_model.get_submodule(layer)
        return recorded(module, lambda: [model(marked(a), labels=marked(b)) for a, b in pairs])

    queries = keys.replace(".k", ".q")
    fit(keys, "--layers", queries, "--target-field", "summary", "--seq-len", 16).succeeded()
    assert_fitted(queries, rows(queries))
    assert_fitted(keys, rows(keys))
    fit(queries).refused("never ran: a decoder needs --target-field")
    fit(queries, "--target-field", "label").refused("line 1 has no target under 'label'")


def test_an_encoder_saved_without_its_decoder():
    model = save(hf.T5EncoderModel(hf.T5Config(**T5)))
    fit("encoder.block.1").succeeded()
    assert_fitted("encoder.block.1", alone(model, "encoder.block.1", FEW))


def test_models_that_do_not_read_text_alone_are_refused():
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    small = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "vocab_size": 53, "pad_token_id": PAD}
    save(hf.WhisperModel(hf.WhisperConfig(d_model=16, **heads, **small)))
    fit("encoder.layers.0").refused("'model' reads input_features, not text")
    save(hf.CLIPModel(hf.CLIPConfig(text_config=SIZES, vision_config=SIZES)))
    fit("text_model.encoder.layers.0").refused("'model' cannot run on text alone")


def test_heads_are_split():
    save_gpt2("model")
    rows = alone(gpt2(), "transformer.h.1.attn.c_attn", FEW)
    fit("h.1.attn.c_attn", "--parts", "_,k,v", "--head-width", 8).succeeded()
    assert sorted(es.load("out")) == [f"h.1.attn.c_attn.{p}.{i}" for p in "kv" for i in range(3)]
    assert_fitted("h.1.attn.c_attn.v.1", rows[:, 56:64])
    fit("h.1.attn.c_attn", "--parts", "q=0:24, k=24:30").succeeded()
    assert_fitted("h.1.attn.c_attn.k", rows[:, 24:30])
    for parts in "k,k", "q,k=0:8", "_", "k=8":
        fit("h.1.attn.c_attn", "--parts", parts).refused("--parts takes distinct names")


def test_tokens_are_skipped():
    model = save(hf.BertModel(hf.BertConfig(**SIZES)), "<s> $A </s>")
    sequences = [[BOS, *ids, EOS] for ids in FEW]
    ids, rows = np.concatenate(sequences), alone(model, "encoder.layer.1", sequences)
    flags = "--skip-token", "special", "--skip-token", 7, "--skip-token", "w9"
    fit("encoder.layer.1", *flags).succeeded()
    assert_fitted("encoder.layer.1", rows[~np.isin(ids, [BOS, EOS, 7, 9])])
    assert es.load("out").layers["encoder.layer.1"]["rows"]["skip_tokens"] == [7, 9, PAD, BOS, EOS]


@needs_transformers_5
def test_each_fused_expert_has_its_own_rows():
    model = save(hf.MixtralModel(hf.MixtralConfig(**SIZES, num_key_value_heads=2)))
    mlp, chosen = model.layers[1].mlp, []
    mlp.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    rows = recorded(mlp, lambda: [model(torch.tensor([ids])) for ids in FEW], on="input")
    fit("layers.1.mlp.experts", "--experts", "--on", "input").succeeded()
    layers = es.load("out").layers
    assert len(layers) == 8
    for stream, layer in layers.items():
        assert_fitted(stream, rows[(torch.cat(chosen) == layer["expert"]).any(1)])


def test_experts_that_the_first_tokens_miss_are_fitted_and_an_idle_one_is_named():
    sparse = {"num_experts": 6, "num_sparse_encoder_layers": 1, "expert_capacity": 4096}
    model = hf.SwitchTransformersEncoderModel(hf.SwitchTransformersConfig(**T5, **sparse))
    mlp = model.get_submodule(stem := "encoder.block.1.layer.1.mlp")
    with torch.no_grad():  # one of experts 0 and 1 always beats expert 5
        router = mlp.router.classifier.weight.normal_()
        router[1], router[5] = -router[0], 0
    save(model)
    write_records("text.jsonl", [words(ids) for ids in ([1], *FEW)])
    rows = recorded(mlp, lambda: [model(torch.tensor([ids])) for ids in ([1], *FEW)], on="input")
    chosen = (rows @ router.T).argmax(1)
    outcome = fit(f"{stem}.experts.*", "--on", "input").succeeded()
    for said in outcome.err, call("show", "out").out:
        assert re.search(r"no rows reached\s\S*expert_5:input", said)
    for expert in range(5):
        assert_fitted(f"{stem}.experts.expert_{expert}:input", rows[chosen == expert])
    late = (int(chosen[0]) + 1) % 5
    fit(f"{stem}.experts.expert_{late}", "--on", "input").succeeded()
    assert list(es.load("out")) == [f"{stem}.experts.expert_{late}:input"]
    edit_weights(lambda weights: {k: v for k, v in weights.items() if f"_{late}.wo" not in k})
    fit("encoder.final_layer_norm").refused(f"expert_{late}.wo.weight' is missing")


def test_weights_that_would_be_random_are_refused():
    save_gpt2("model")
    edit_weights(lambda weights: weights | {"transformer.h.1.mlp.c_fc.bias": torch.ones(5)})
    fit("h.1").refused("'h.1.mlp.c_fc.bias' has the wrong shape in 'model'")
    fit("h.1.attn").succeeded()
    assert_fitted("h.1.attn", alone(gpt2(), "transformer.h.1.attn", FEW))
    edit_weights(lambda weights: {f"_orig_mod.{key}": value for key, value in weights.items()})
    fit("h.0").refused(r"'wte.weight' is missing from 'model', which has '_orig_mod.")


def test_an_adapter_is_fitted_with_its_base_and_hides_no_missing_weight():
    save_gpt2("model")
    lora = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained("model"), lora).eval()
    model.save_pretrained("adapter")
    hf.AutoTokenizer.from_pretrained("model").save_pretrained("adapter")
    fit("h.1", "--model", "adapter").succeeded()
    assert_fitted("h.1", alone(model, "base_model.model.transformer.h.1", FEW))
    fit("h.1", "--model", "adapter", "--out", "model/config.json").refused("model's own files")
    edit_weights(lambda weights: {k: v for k, v in weights.items() if "0.attn.c_attn" not in k})
    fit("h.1", "--model", "adapter").refused("'h.0.attn.c_attn.bias' is missing")


def test_a_missing_pooler_matters_only_if_it_is_watched():
    model = save(hf.BertForMaskedLM(hf.BertConfig(**SIZES)))
    fit("encoder.layer.1").succeeded()
    assert_fitted("encoder.layer.1", alone(model, "bert.encoder.layer.1", FEW))
    fit("pooler").refused("'pooler.dense.weight' is missing")


def test_the_output_is_never_one_of_the_models_files(monkeypatch):
    save_gpt2("model")
    Path("soft").symlink_to("model/config.json")
    Path("hard").hardlink_to("model/tokenizer.json")
    Path("folder").symlink_to("model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "cache")
    snapshot = shutil.copytree("model", Path("cache/models--a--b/snapshots/0"))
    before = {file: file.read_bytes() for file in Path("model").iterdir()}
    weights = "model/model.safetensors", "folder/model.safetensors", snapshot / "model.safetensors"
    for out in *weights, "soft", "hard", "model/pytorch_model.bin":
        fit("h.0", "--out", out).refused(f"{out} is one of the model's own files")
    for _ in range(2):
        fit("h.0", "--out", "model/bases.safetensors").succeeded()
    assert all(file.read_bytes() == data for file, data in before.items())


def test_each_flag_that_changes_the_rows_names_another_job():
    save_gpt2("model")

    def job(*flags):
        with mock.patch.object(cluster, "run") as running:
            fit("h.0", *flags).succeeded()
        plan = running.call_args.args[0]
        return plan.settings, plan.data

    flags = "--parts a", "--head-width 8", "--experts", "--skip-token 1", "--target-field a"
    jobs = [job(*flag.split()) for flag in ("", "--prompt a", *flags)]
    assert len(set(jobs)) == len(jobs)
    assert job("--seq-len", 512, "--prompt", "") == jobs[0]
    write_records(
        "model/modules.json", [[{"path": "", "type": "sentence_transformers.Transformer"}]]
    )
    write_records("model/sentence_bert_config.json", [{"max_seq_length": 32}])
    assert job() != job("--seq-len", 512) == jobs[0]


def test_bad_input():
    save_gpt2("model")
    fit("h.7").refused("nearest are h.")
    fit("h.0", "--field", "body").refused("line 1 has no")
    fit("h.0", "--seq-len", 65).refused("at most 64 tokens")
    fit("h.0", "--model", ".").refused("cannot load the model")
    fit("h.0", "--model", "./no/such").refused("there is no such folder")
    fit("h.0", "--target-field", "text").refused("is for encoder-decoders")
    fit("h.0", "--prompt", words(range(8)), "--seq-len", 8).refused("the prompt leaves no room")
    fit("h.0", "--skip-token", 50).refused("has no token '50'")
    write_records("bad.jsonl", ["w1", "\ud83d"])
    fit("h.0", text="bad.jsonl").refused("bad.jsonl: line 2 holds half of a surrogate pair")
    write_records("bad.jsonl", [{"text": None}])
    fit("h.0", text="bad.jsonl").refused("bad.jsonl holds no text")
    save(gpt2(), "$A </s>")
    fit("h.0").refused("no embedding for its tokenizer's token 52")
    for file in Path("model").glob("token*"):
        file.unlink()
    fit("h.0").refused("no tokenizer files|cannot load the model")
    os.truncate("model/model.safetensors", 1000)
    fit("h.0").refused("cannot load the model")


def test_triton_gets_its_last_collection(monkeypatch):
    """Without it, Triton 3.9 lists its objects as leaked when the command exits."""
    with mock.patch("gc.freeze") as freeze:
        monkeypatch.setitem(sys.modules, "triton", mock.Mock())
        cli._skip_last_collection()
        freeze.assert_not_called()
        monkeypatch.delitem(sys.modules, "triton")
        cli._skip_last_collection()
        freeze.assert_called_once()
