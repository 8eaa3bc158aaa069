"""`export_lora`, judged by what PEFT makes of the adapter."""

import copy
import json

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from torch import nn

import eigenstream as es
from tests import truth
from tests.models import gpt2, recorded, tokens

IDS = tokens(8, 30)
SMALL = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
SMALL |= {"hidden_size": 16, "intermediate_size": 24}


def learned(model, layers="h.*.mlp.c_*", rank=6, given=IDS, **options):
    with es.attach(model, layers, rank, **{"on": "input"} | options) as tap:
        model(given)
    return tap.result()


def loaded(model, folder):
    return PeftModel.from_pretrained(copy.deepcopy(model), folder, is_trainable=True).eval()


def adapters(adapted):
    found = adapted.get_base_model().named_modules()
    return {name: layer for name, layer in found if hasattr(layer, "lora_A")}


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        (None, 1),
        (LoraConfig(r=4, lora_alpha=10), 2.5),
        (LoraConfig(r=4, lora_alpha=10, use_rslora=True), 5),
        (LoraConfig(r=64, lora_alpha=16, use_dora=True), 0.25),
    ],
)
def test_each_layer_starts_from_its_pca_at_one_scale_whatever_its_rank(tmp_path, config, scale):
    result = learned(model := gpt2())
    ranks = es.choose_ranks(result, 14)
    assert len(set(ranks.values())) > 1
    es.export_lora(result, model, tmp_path, rank=ranks, config=config)
    layers = adapters(adapted := loaded(model, tmp_path))
    assert {f"{name}:input": layer.r["default"] for name, layer in layers.items()} == ranks
    for name, layer in layers.items():
        rows = recorded(model.get_submodule(name), lambda: model(IDS), "input")
        assert truth.excess(layer.lora_A["default"].weight.detach(), rows) < 1e-6
        assert layer.scaling["default"] == pytest.approx(scale)
    torch.testing.assert_close(adapted(IDS).logits, model(IDS).logits)


def test_the_config_picks_the_layers_and_their_ranks_and_keeps_its_options(tmp_path):
    config = LoraConfig(
        r=4,
        target_modules=["c_fc"],
        rank_pattern={"1.mlp.c_fc": 2},
        alpha_pattern={"0.mlp.c_fc": 12},
        lora_dropout=0.25,
        task_type="CAUSAL_LM",
        modules_to_save=["ln_f"],
    )
    result = learned(model := gpt2())
    for rank, ranks in ((None, [4, 2]), (5, [5, 5])):
        es.export_lora(result, model, tmp_path, rank=rank, config=config)
        layers = adapters(adapted := loaded(model, tmp_path)).values()
        assert [layer.r["default"] for layer in layers] == ranks
        assert [layer.scaling["default"] for layer in layers] == [3, 4]
        assert {layer.lora_dropout["default"].p for layer in layers} == {0.25}
        assert type(adapted).__name__ == "PeftModelForCausalLM"
        assert adapted.transformer.ln_f.modules_to_save["default"].weight.requires_grad


@pytest.mark.parametrize("config", [None, LoraConfig(r=4, task_type="SEQ_CLS")])
@pytest.mark.parametrize(
    ("kind", "layers", "sizes"),
    [
        ("llama", ["**.q_proj", "score"], {}),
        ("distilbert", "**.q_lin", {"hidden_dim": 24}),
        ("modernbert", "**.Wqkv", {}),
    ],
)
def test_a_classifiers_new_head_is_trained_and_saved(tmp_path, kind, layers, sizes, config):
    settings = transformers.AutoConfig.for_model(kind, **SMALL | sizes)
    transformers.AutoModel.from_config(settings).save_pretrained(tmp_path / "backbone")

    def with_new_head():
        auto = transformers.AutoModelForSequenceClassification
        return auto.from_pretrained(tmp_path / "backbone", num_labels=3)

    model = with_new_head()
    es.export_lora(learned(model, layers), model, tmp_path / "start", config=config)
    adapted, labels = loaded(model, tmp_path / "start"), torch.arange(8) % 3
    torch.testing.assert_close(adapted(IDS).logits, model(IDS).logits)
    adapted(IDS, labels=labels).loss.backward()
    moved = [name for name, weight in adapted.named_parameters() if weight.grad is not None]
    assert any("modules_to_save" in name for name in moved)
    torch.optim.Adam(adapted.parameters(), 0.1).step()
    adapted.save_pretrained(tmp_path / "trained")
    again = loaded(with_new_head(), tmp_path / "trained")
    torch.testing.assert_close(again(IDS).logits, adapted(IDS).logits)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_head_that_predicts_tokens_stays_frozen_and_tied(tmp_path):
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))
    for model, layer in ((bert, "**.query"), (gpt2(), "lm_head")):
        es.export_lora(learned(model, layer), model, tmp_path)
        weights = loaded(model, tmp_path).named_parameters()
        trained = [name.split(".")[-3] for name, weight in weights if weight.requires_grad]
        assert trained == ["lora_A", "lora_B"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_model_the_config_and_the_folder_are_left_as_they_were(tmp_path, wrapped):
    def state():
        weights = [(n, w.requires_grad, w.tolist()) for n, w in model.named_parameters()]
        hooks = [len(module._forward_hooks) for module in model.modules()]
        return repr(model), weights, hooks, repr(config), torch.get_rng_state().tolist()

    result, model = learned(gpt2()), gpt2()
    model.transformer.gradient_checkpointing = True  # PEFT then hooks the embeddings
    if wrapped:
        own = {"target_modules": ["c_fc", "c_attn"], "modules_to_save": ["ln_f"]}
        model = get_peft_model(
            model, LoraConfig(init_lora_weights=False, fan_in_fan_out=True, **own)
        )
    config = LoraConfig(r=2, bias="lora_only", modules_to_save=["ln_f"], task_type="CAUSAL_LM")
    (tmp_path / "README.md").write_text("mine")
    before = state()
    es.export_lora(result, model, tmp_path, rank=3, config=config)
    assert state() == before
    assert (tmp_path / "README.md").read_text() == "mine"
    adapted = loaded(gpt2(), tmp_path)
    assert len(adapters(adapted)) == 4
    torch.testing.assert_close(adapted(IDS).logits, gpt2()(IDS).logits)


def test_a_result_learned_on_an_adapted_model_serves_the_bare_one(tmp_path):
    model = get_peft_model(gpt2(), LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True))
    es.export_lora(learned(model), gpt2(), tmp_path, rank={"h.0.**": 2, "**": 3})
    layers = adapters(loaded(gpt2(), tmp_path)).values()
    assert [layer.r["default"] for layer in layers] == [2, 2, 3, 3]


def test_a_name_that_ends_another_is_not_taken_for_it(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), *(nn.Sequential(nn.Linear(8, 8)) for _ in range(2)))
    result = learned(model, ["0", "1.0"], {"0": 2, "1.0": 3}, torch.randn(20, 8))
    es.export_lora(result, torch.compile(model, backend="eager"), tmp_path)
    layers = adapters(loaded(model, tmp_path))
    assert {name: layer.r["default"] for name, layer in layers.items()} == {"0": 2, "1.0": 3}


def test_the_layers_beside_fused_experts_are_adapted_alone(tmp_path):
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    sizes |= {"num_key_value_heads": 2, "num_hidden_layers": 3}
    model = transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**SMALL | sizes))
    for layers in ("layers.1.self_attn.q_proj", ["**.self_attn.*_proj", "**.shared_expert.*_proj"]):
        es.export_lora(result := learned(model, layers), model, tmp_path)
        assert {f"{name}:input" for name in adapters(loaded(model, tmp_path))} == set(result)


def test_a_packed_or_offloaded_weight_is_not_read(tmp_path):
    model = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 4))
    result = learned(model, "*", 2, torch.randn(20, 8))
    held = copy.deepcopy(model)
    held[0].weight = nn.Parameter(torch.zeros(24, 1, dtype=torch.uint8), requires_grad=False)
    held[1].to("meta")
    es.export_lora(result, held, tmp_path)
    for name, layer in adapters(loaded(model, tmp_path)).items():
        assert torch.equal(layer.lora_A["default"].weight, result[f"{name}:input"].components)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["rank_pattern"] == {}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoraConfig(r=8), "'transformer.h.0.mlp.c_fc:input': rank 8 is neither among the 6"),
        (LoraConfig(r=2, target_modules=["c_proj"]), "targets 'transformer.h.0.attn.c_proj'"),
        (LoraConfig(r=2, target_modules=["c_fc", "wte"]), "targets 'transformer.wte'"),
        (LoraConfig(r=2, target_modules=["q_proj"]), "q_proj.* not found"),
        (LoraConfig(r=2, init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (LoraConfig(r=2, layer_replication=[(0, 2), (1, 2)]), "layer_replication="),
        (LoraConfig(r=2, layers_to_transform=[0]), "needs target_modules"),
        (IA3Config(), "not a IA3Config"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, config, message):
    result = learned(model := gpt2())
    with pytest.raises(es.EigenstreamError, match=message):
        es.export_lora(result, model, tmp_path / "adapter", config=config)
    assert not (tmp_path / "adapter").exists()
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_stream_that_is_no_linear_layers_input_is_refused(tmp_path):
    fine = learned(model := gpt2(), "h.0.mlp.c_fc")

    def moved(**site):
        return es.Result(fine, {name: layer | site for name, layer in fine.layers.items()})

    for result, message in [
        (learned(model, on="output"), "not a layer's whole input"),
        (learned(model, "h.0.mlp"), "GPT2MLP, not a linear layer"),
        (moved(module="h.0.mlp.c_proj"), "takes 96 channels, not 24"),
        (moved(expert=0), "is a fused expert"),
        (es.Result({}), "no streams"),
    ]:
        with pytest.raises(es.EigenstreamError, match=message):
            es.export_lora(result, model, tmp_path)
