"""A probe's targets stay with their own positions however a layer lays those out, or it refuses."""

import pytest
import torch
from torch import nn

import eigenstream as es
from tests import architectures as given
from tests.architectures import needs_transformers_5, padded, tiny
from tests.models import recorded
from tests.probing import LENGTHS, RIDGE, alone, assert_is_ridge, pooled, texts

pytestmark = pytest.mark.usefixtures("no_gradients")
REAL = torch.arange(6) < torch.tensor(LENGTHS)[:, None]
ROWS, TARGETS = (torch.randn(6, 6, n, generator=torch.Generator().manual_seed(n)) for n in (4, 2))


def probed(model, layer, batch, labels, pool=None, times=1, sequence=None, **options):
    """Only the last of its forwards counts. The third one goes untraced, where that is safe."""
    with es.probe(model, layer, pool, ridge=RIDGE, **options) as probes:
        for _ in range(times):
            probes.clear()
            with probes.targets(labels, sequence=sequence):
                model(**batch)
    result = probes.result()
    return result if len(result) > 1 else next(iter(result.values()))


class Moved(nn.Module):
    def __init__(self, move):
        super().__init__()
        self.move, self.layer = move, nn.Identity()

    def forward(self, rows, attention_mask=None):
        return self.layer(self.move(rows))


# Each with the positions that it keeps.
MOVES = {
    "time first": (lambda x: x.transpose(0, 1), lambda real: real),
    "flattened": (lambda x: x.transpose(0, 1).flatten(0, 1), lambda real: real),
    "reversed": (lambda x: x.flip(0, 1), lambda real: real),
    "sliced": (lambda x: x[:, 1:], lambda real: real & (torch.arange(6) > 0)),
    "routed": (lambda x: x[x[..., 0] > -0.5], lambda real: real & (ROWS[..., 0] > -0.5)),
}


@pytest.mark.parametrize("masked", [False, True], ids=["whole", "padded"])
@pytest.mark.parametrize("move", MOVES)
def test_token_targets_follow_their_positions(move, masked):
    move, keep = MOVES[move]
    batch = {"rows": ROWS} | ({"attention_mask": REAL} if masked else {})
    kept = keep(REAL if masked else torch.ones_like(REAL))
    head = probed(Moved(move), "layer", batch, TARGETS, times=3)
    assert_is_ridge(head, ROWS[kept], TARGETS[kept])


@pytest.mark.parametrize("pool", ["mean", "last"])
@pytest.mark.parametrize("move", MOVES)
def test_pooling_follows_the_samples(move, pool):
    move, keep = MOVES[move]
    head = probed(Moved(move), "layer", {"rows": ROWS, "attention_mask": REAL}, TARGETS[0], pool, 3)
    samples = [rows[own] for rows, own in zip(ROWS, keep(REAL), strict=True) if own.any()]
    assert_is_ridge(head, pooled(samples, pool), TARGETS[0][keep(REAL).any(1)])


@pytest.mark.parametrize("move", ["time first", "flattened", "reversed"])
def test_samples_are_followed_in_a_model_with_no_mask(move):
    head = probed(Moved(MOVES[move][0]), "layer", {"rows": ROWS}, TARGETS[0], "mean", 3)
    assert_is_ridge(head, ROWS.mean(1), TARGETS[0])


@pytest.mark.parametrize(
    ("move", "pool"),
    [
        (lambda x: torch.fft.fft(x, dim=0).real, "mean"),
        (lambda x: x.transpose(0, 2), "mean"),
        (lambda x: x[:, 1:] - x[:, :-1], None),
        (lambda x: torch.cat([torch.zeros(6, 1, 4), x], 1), None),
    ],
)
def test_rows_of_no_one_target_are_refused(move, pool):
    with pytest.raises(ValueError, match=r"'layer': .*(could not be matched|span several)"):
        probed(Moved(move), "layer", {"rows": ROWS}, TARGETS[0] if pool else TARGETS, pool)


def test_a_square_time_first_input_is_refused_unless_its_mask_shows_the_batch():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(4, 2, 8).eval()
    batch = {"src": ROWS.transpose(0, 1), "src_key_padding_mask": ~REAL}
    samples = [{"src": rows[real][:, None]} for rows, real in zip(ROWS, REAL, strict=True)]
    rows = alone(model, "linear2", samples)
    assert_is_ridge(
        probed(model, "linear2", batch, TARGETS[0], "last"), pooled(rows, "last"), TARGETS[0]
    )
    with pytest.raises(ValueError, match="either way round"):
        probed(model, "linear2", batch, TARGETS)
    with pytest.raises(ValueError, match="either could be the batch"):
        probed(model, "linear2", {"src": batch["src"]}, TARGETS[0], "mean")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    samples = [{"src": rows[real][None]} for rows, real in zip(ROWS, REAL, strict=True)]
    batch, rows = {"src": ROWS, "src_key_padding_mask": ~REAL}, alone(model, "layers.0", samples)
    assert_is_ridge(probed(model, "layers.0", batch, TARGETS), torch.cat(rows), TARGETS[REAL])
    assert_is_ridge(
        probed(model, "layers.0", batch, TARGETS[0], "last"), pooled(rows, "last"), TARGETS[0]
    )


@needs_transformers_5
def test_each_fused_expert_gets_its_own_tokens_targets():
    model, samples, name = tiny("mixtral"), texts(), "layers.0.mlp"
    rows = torch.cat(alone(model, name, samples, "input"))
    choices = (rows @ model.get_submodule(name).gate.weight.T).topk(2).indices
    layer = es.Layer(f"{name}.experts", on="input", experts=True)
    result = probed(model, layer, padded(samples, junk=True), TARGETS, times=3)
    assert len(result) == 4
    for expert, head in enumerate(result.values()):
        own = (choices == expert).any(1)
        assert_is_ridge(head, rows[own], TARGETS[REAL][own])


def test_an_encoder_decoders_targets_are_for_one_of_its_sequences():
    model, samples = tiny("t5"), [given.translation(n, 8 - n) for n in LENGTHS]
    batch, keys = padded(samples), "decoder.block.0.layer.1.EncDecAttention.k"
    with pytest.raises(ValueError, match="both the source and the target"):
        probed(model, keys, batch, TARGETS)
    with pytest.raises(ValueError, match="follows the source, and the targets the target"):
        probed(model, keys, batch, TARGETS, sequence="target")
    for name, role, mask in [(keys, "source", ""), ("decoder.block.1", "target", "decoder_")]:
        rows, real = alone(model, name, samples), batch[f"{mask}attention_mask"].bool()
        assert_is_ridge(
            probed(model, name, batch, TARGETS, sequence=role), torch.cat(rows), TARGETS[real]
        )
        assert_is_ridge(
            probed(model, name, batch, TARGETS[0], "mean"), pooled(rows, "mean"), TARGETS[0]
        )


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.prompt = tiny("llama"), nn.Parameter(torch.randn(1, 2, 16))

    def forward(self, input_ids, attention_mask):
        words = self.model.embed_tokens(input_ids)
        joined = torch.cat([self.prompt.expand(len(words), -1, -1), words], 1)
        mask = nn.functional.pad(attention_mask, (2, 0), value=1)
        return self.model(inputs_embeds=joined, attention_mask=mask)


def test_a_soft_prompt_is_pooled_and_has_no_token_targets():
    model, samples, name = Prompted(), texts(), "model.layers.1"
    batch, rows = padded(samples), alone(model, name, samples)
    assert_is_ridge(
        probed(model, name, batch, TARGETS[0], "mean"), pooled(rows, "mean"), TARGETS[0]
    )
    tokens = torch.cat([own[2:] for own in rows])
    assert_is_ridge(probed(model, name, batch, TARGETS), tokens, TARGETS[REAL])


def test_images_pool_over_their_positions():
    samples, labels = [given.image() for _ in range(5)], [0, 1, 2, 0, 1]  # and five positions
    batch, vit = padded(samples), tiny("vit")
    for name, pool in [("layernorm", "first"), ("pooler", None)]:
        rows = pooled(alone(vit, name, samples), "first")
        assert_is_ridge(probed(vit, name, batch, labels, pool, 3), rows, labels)
    resnet, name = tiny("resnet", hidden_sizes=[8], depths=[1]), "embedder.embedder"
    rows = resnet.get_submodule(name)(batch["pixel_values"]).mean((2, 3))
    assert_is_ridge(probed(resnet, name, batch, labels, "mean", 3), rows, labels)
    with pytest.raises(ValueError, match=r"a sample's first.*use pool='mean'"):
        probed(resnet, name, batch, labels, "first")


def test_samples_are_followed_through_resampling():
    model, images = nn.Sequential(nn.Upsample(scale_factor=2)), torch.randn(6, 4, 3, 3)
    head = probed(model, es.Layer("0", axis=1), {"input": images}, TARGETS[0], "mean")
    assert_is_ridge(head, images.mean((2, 3)), TARGETS[0])


def test_a_label_for_each_pixel():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Conv2d(4, 5, 3, padding=1)), torch.randn(4, 4, 6, 6)
    labels = torch.randint(3, (4, 6, 6))
    rows = model(images).movedim(1, -1).flatten(0, 2)
    assert_is_ridge(probed(model, "0", {"input": images}, labels), rows, labels.flatten())


@pytest.mark.parametrize("shown", ["position_ids", "attention_mask"])
def test_packed_documents_take_token_targets_and_are_not_pooled(shown):
    model, documents = tiny("llama"), torch.arange(6) // 3
    seen = (documents[:, None] == documents).tril().expand(6, 1, 6, 6)
    signs = {"position_ids": (torch.arange(6) % 3).expand(6, 6), "attention_mask": seen}
    batch = {"input_ids": torch.randint(3, 39, (6, 6)), shown: signs[shown], "use_cache": False}
    rows = recorded(model.norm, lambda: model(**batch))
    assert_is_ridge(probed(model, "norm", batch, TARGETS), rows, TARGETS.flatten(0, 1))
    with pytest.raises(ValueError, match="packs several documents"):
        probed(model, "norm", batch, TARGETS[0], "mean")


def test_what_is_not_one_whole_forward_is_refused():
    model, batch = tiny("gpt2", "AutoModelForCausalLM"), padded(texts([3] * 6))
    cache = model(**batch).past_key_values
    with es.probe(model, "h.0.mlp", "mean") as probes, probes.targets(TARGETS[0]):
        with pytest.raises(ValueError, match="generate cannot be probed"):
            model.generate(**batch, max_new_tokens=1)
        with pytest.raises(ValueError, match="goes on from a cache"):
            model(batch["input_ids"], past_key_values=cache)
        with pytest.raises(ValueError, match="outside the model's forward"):
            model.transformer.h[0].mlp(torch.randn(6, 3, 16))
    assert probes.counts == {}
    with pytest.raises(ValueError, match="runs more than once"):
        probed(tiny("albert"), "encoder.albert_layer_groups.0", batch, TARGETS[0], "mean")
