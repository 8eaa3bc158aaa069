"""A probe's targets stay with their own positions however a layer lays those out, or it refuses."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import eigenstream as es
from tests import architectures as given
from tests.architectures import needs_transformers_5, padded, tiny
from tests.models import recorded
from tests.probing import LENGTHS, RIDGE, alone, assert_is_ridge, pooled, texts

pytestmark = pytest.mark.usefixtures("no_gradients")
REAL = torch.arange(6) < torch.tensor(LENGTHS)[:, None]
ROWS, TARGETS = (torch.randn(6, 6, n, generator=torch.Generator().manual_seed(n)) for n in (4, 2))
IDS = torch.randint(40, (6, 6), generator=torch.Generator().manual_seed(0))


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


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.before = nn.Embedding(40, 4), nn.Identity()
        self.lstm, self.after = nn.LSTM(4, 3, batch_first=True), nn.Identity()
        self.final = nn.Identity()

    def forward(self, x, lengths):
        x = self.before(x if x.is_floating_point() else self.embed(x))
        steps, (state, _) = self.lstm(rnn.pack_padded_sequence(x, lengths, True, False))
        return self.after(rnn.pad_packed_sequence(steps, True)[0]), self.final(x[:, 0] * 2), state


def unpadded(model, layer, x):
    samples = [{"x": own[None, :n], "lengths": [n]} for own, n in zip(x, LENGTHS, strict=True)]
    return alone(model, layer, samples)


@pytest.mark.parametrize("x", [IDS, ROWS], ids=["ids", "floats"])
@pytest.mark.parametrize("layer", ["before", "after"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_padding_that_only_packing_shows_is_refused(mode, layer, x):
    model = Packing()
    with mode(), es.probe(model, layer, "mean", ridge=RIDGE) as probes:
        for _ in range(3):  # after which a call might go untraced
            with probes.targets(TARGETS[0]):
                model(x, [6] * 6)
        probes.clear()
        for lengths in [LENGTHS, [4] * 6][: 1 + (layer == "before")]:
            with pytest.raises(ValueError, match="packs sequences"), probes.targets(TARGETS[0]):
                model(x, lengths)
        with probes.targets(TARGETS[0]), probes.masked(REAL):
            model(x, LENGTHS)
    assert_is_ridge(probes.result()[layer], pooled(unpadded(model, layer, x), "mean"), TARGETS[0])


def test_what_packing_leaves_free_of_padding_needs_no_mask():
    model, batch = Packing(), {"x": IDS, "lengths": LENGTHS}
    rows, skipping = unpadded(model, "after", IDS), TARGETS.where(REAL[..., None], -100)
    head = probed(model, "lstm", batch, TARGETS[0], "last")
    assert_is_ridge(head, pooled(rows, "last"), TARGETS[0])
    assert_is_ridge(probed(model, "after", batch, skipping), torch.cat(rows), TARGETS[REAL])
    whole = model.embed(IDS)
    assert_is_ridge(probed(model, "final", batch, TARGETS[0], "mean"), whole[:, 0] * 2, TARGETS[0])
    head = probed(model, "before", batch, TARGETS[0], "mean", mask=None)
    assert_is_ridge(head, whole.mean(1), TARGETS[0])
    with pytest.raises(ValueError, match="packs sequences"):
        probed(model, "after", batch, TARGETS)


class Encoding(nn.Module):
    def __init__(self, move, nested):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.move, self.encoder = move, nn.TransformerEncoder(layer, 2, None, nested)
        self.eval()

    def forward(self, rows, attention_mask):
        rows, real = self.move(rows, attention_mask)
        return self.encoder(rows, src_key_padding_mask=~real)


def with_class_token(rows, real):
    token = torch.arange(4.0).expand(len(rows), 1, 4)
    return torch.cat([token, rows], 1), nn.functional.pad(real, (1, 0), value=True)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("nested", [True, False], ids=["nested", "dense"])
@pytest.mark.parametrize(
    ("move", "added"),
    [(with_class_token, 1), (lambda rows, real: (rows.flip(0), real.flip(0)), 0)],
    ids=["class token", "reordered"],
)
def test_an_encoders_input_may_be_rearranged(move, added, nested):
    model, name = Encoding(move, nested), "encoder.layers.1"
    samples = [
        {"rows": rows[None, real], "attention_mask": real[None, real]}
        for rows, real in zip(ROWS, REAL, strict=True)
    ]
    batch, rows = (
        {"rows": ROWS, "attention_mask": REAL},
        alone(Encoding(move, False), name, samples),
    )
    for pool in ("first", "mean", "last"):
        head = probed(model, name, batch, TARGETS[0], pool, 3)
        assert_is_ridge(head, pooled(rows, pool), TARGETS[0])
    tokens = torch.cat([own[added:] for own in rows])
    assert_is_ridge(probed(model, name, batch, TARGETS, times=3), tokens, TARGETS[REAL])


class BatchFirst(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, attention_mask):
        return self.model(x.transpose(0, 1))


@pytest.mark.parametrize("x", [IDS, ROWS], ids=["ids", "floats"])
def test_a_time_first_lstm_is_pooled_through_a_wrapper(x):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity() if x is ROWS else nn.Embedding(40, 4), nn.LSTM(4, 3))
    with pytest.raises(ValueError, match="takes the batch first and transposes it"):
        probed(model, "1", {"input": x[:, :5].transpose(0, 1)}, TARGETS[0], "last")
    for own in (x, x[:, :5]):
        batch = {"x": own, "attention_mask": torch.ones(own.shape[:2])}
        head = probed(BatchFirst(model), "model.1", batch, TARGETS[0], "last")
        assert_is_ridge(head, model(own.transpose(0, 1))[0][-1], TARGETS[0])


def test_an_image_pooler_has_no_first_token_to_skip():
    batch = padded([given.image() for _ in range(3)])
    with pytest.raises(ValueError, match=r"'pooler'.*without skip_first"):
        probed(tiny("vit"), "pooler", batch, [0, 1, 0], skip_first=1)
