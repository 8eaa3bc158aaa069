"""Mixtures of experts: rows follow their tokens to each expert, and an idle one costs nothing."""

import pytest
import torch
from torch import nn

import eigenstream as es
from tests.architectures import needs_transformers_5, tiny
from tests.batches import batch
from tests.models import assert_is_pca, learned, recorded

pytestmark = pytest.mark.usefixtures("no_gradients")
FUSED = "layers.0.mlp.experts"


class Routed(nn.Module):
    """Sorts its tokens by expert, and never uses the third."""

    def __init__(self):
        super().__init__()
        self.sorted = nn.Identity()
        self.branches = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, rows, attention_mask):
        flat = rows.flatten(0, 1)
        choices, order = (flat[:, 0] > 0).long().sort()
        parts = self.sorted(flat[order]).split(choices.bincount(minlength=3).tolist())
        done = [
            branch(part) for branch, part in zip(self.branches, parts, strict=True) if len(part)
        ]
        return torch.empty_like(flat).index_copy(0, order, torch.cat(done)).view_as(rows)


@pytest.mark.parametrize("remote", [False, True])
def test_sorted_rows_and_an_idle_expert(served, remote, caplog):
    model, real, rows = Routed(), batch([30, 4, 17])[1], torch.randn(3, 30, 6)
    options = {"server": served[1], "job": "job"} if remote else {}
    with es.attach(model, ["sorted", "branches.*", ""], 2, **options) as tap:
        output = model(rows, real)
    result, kept = tap.result(), rows[real]
    assert_is_pca(result["sorted"], kept)
    assert_is_pca(result["model"], output[real])
    assert_is_pca(result["branches.1"], model.branches[1](kept[kept[:, 0] > 0]))
    assert (result.idle, result.thin) == (("branches.2",), ())
    assert "no rows reached 'branches.2'" in caplog.text


def test_an_expert_that_only_padding_reached_is_idle_and_a_thin_one_is_named(tmp_path):
    model, real, rows = Routed(), batch([9, 3])[1], torch.randn(2, 9, 6)
    rows[..., 0] = torch.where(real, 1, -1)
    with es.attach(model, "branches.[01]", 6) as tap:
        model(rows, real & (torch.arange(9) < 8))
    tap.result().save(tmp_path / "result")
    result = es.load(tmp_path / "result")
    assert (list(result), result.idle, result.thin) == (
        ["branches.1"],
        ("branches.0",),
        ("branches.1",),
    )


@needs_transformers_5
def test_a_mask_of_ones_over_routed_experts():
    model, (ids, real), name = tiny("qwen2_moe"), batch([12, 12]), f"{FUSED}.act_fn"
    rows = recorded(model.get_submodule(name), lambda: model(ids, real.long()))
    assert len(rows) == 48
    assert_is_pca(learned(model, name, lambda: model(ids, real.long())), rows)


def routing(model, run):
    """The fused module's tokens, choices and weights."""
    seen = []
    with model.get_submodule(FUSED).register_forward_pre_hook(lambda _, given: seen.extend(given)):
        run()
    return seen


def by_hand(fused, expert, tokens, change=lambda stage, rows: rows):
    """One expert's input, activation and output, in float64."""
    tokens = change(0, tokens.double())
    gate, up = (tokens @ fused.gate_up_proj[expert].double().T).chunk(2, 1)
    active = change(1, nn.functional.silu(gate))
    return tokens, active, change(2, (active * up) @ fused.down_proj[expert].double().T)


STAGES = f"{FUSED}:input", f"{FUSED}.act_fn", FUSED
LAYERS = [es.Layer(FUSED, "input", experts=True)]
LAYERS += [es.Layer(name, experts=True) for name in STAGES[1:]]


@needs_transformers_5
@pytest.mark.parametrize("kernel", ["eager", "grouped_mm", "batched_mm"])
def test_each_fused_expert_has_its_own_subspaces(kernel):
    model, (ids, real) = tiny("mixtral", experts_implementation=kernel), batch([40, 7, 25])
    before = model(ids, real.long())[0]
    with (
        es.attach(model, LAYERS, 2, skip_first=1) as tap,
        es.attach(model, STAGES[1], 2) as pooled,
    ):
        assert torch.equal(model(ids, real.long())[0], before)
    tokens, choices, _ = routing(model, lambda: model(ids, real.long()))
    result, kept = tap.result(), (real & (torch.arange(40) > 0)).flatten()
    for expert in range(4):
        own = tokens[kept & (choices == expert).any(1)]
        for stage, rows in zip(
            STAGES, by_hand(model.get_submodule(FUSED), expert, own), strict=True
        ):
            assert_is_pca(result[f"{stage}.{expert}"], rows, 1e-3)
    assert pooled.counts == {STAGES[1]: 2 * 72}


@needs_transformers_5
def test_apply_rebuilds_each_fused_experts_rows_in_its_own_subspace():
    model, (ids, _) = tiny("mixtral"), batch([40, 40])
    fused = model.get_submodule(FUSED)
    with es.attach(model, LAYERS, 3) as tap:
        tokens, choices, weights = routing(model, lambda: model(ids))
    names = [name for name in tap.result() if not name.endswith(".3")]  # as if that one were idle
    result = es.Result({name: tap.result()[name] for name in names}, tap.result().layers)
    expected = torch.zeros_like(tokens).double()
    for expert in range(4):

        def rebuilt(stage, rows, expert=expert):
            found = result.get(f"{STAGES[stage]}.{expert}")
            return found.inverse_transform(found.transform(rows)) if found else rows

        share = (weights * (choices == expert)).sum(1, keepdim=True)
        expected += share * by_hand(fused, expert, tokens, rebuilt)[2]
    with es.apply(model, result):
        torch.testing.assert_close(recorded(fused, lambda: model(ids)), expected.float())


@needs_transformers_5
def test_idle_fused_experts_are_named():
    model = tiny("mixtral", num_local_experts=8, num_experts_per_tok=1)
    with es.attach(model, LAYERS[0], 2) as tap:
        _, choices, _ = routing(model, lambda: model(batch([3])[0]))
    idle = set(range(8)) - set(choices.flatten().tolist())
    assert tap.result().idle == tuple(f"{STAGES[0]}.{expert}" for expert in sorted(idle))


def test_experts_that_are_not_fused_are_refused_with_the_way_to_watch_them():
    with pytest.raises(ValueError, match=r"'branches.0' is not in a fused module.*glob"):
        es.attach(Routed(), es.Layer("branches.0", experts=True), 2)
