"""A `Layer`'s axis, index and unequal parts, through `attach` and `apply`."""

import numpy as np
import pytest
import torch
from torch import nn

import eigenstream as es
from tests import truth

RANK = 2
ROWS = truth.decaying_rows(576, 12)
OTHER = truth.decaying_rows(576, 7, seed=1)
CUBES = ROWS.view(4, 12, 12, 12)  # only `axis` can say where its channels are


class Passing(nn.Module):
    """Its layer takes any arguments, and gives them back as a tuple."""

    class Through(nn.Module):
        def forward(self, *values):
            return values[0] if len(values) == 1 else values

    def __init__(self):
        super().__init__()
        self.layer = self.Through()

    def forward(self, *values):
        return self.layer(*values)


def learned(layers, *values):
    with es.attach(model := Passing(), layers, RANK) as tap:
        model(*values)
    return tap.result()


def applied(result, *values):
    with es.apply(model := Passing(), result):
        return model(*values)


def assert_is_pca(found, rows):
    variances, directions = truth.pca(rows, RANK)
    assert found.count == len(rows)
    assert truth.distance(found.components, directions) < 1e-5
    np.testing.assert_allclose(found.explained_variance, variances, rtol=1e-5)


def assert_is_rebuilt(found, rows):
    basis, mean = truth.pca(rows, RANK)[1], truth.wide(rows).mean(0)
    expected = (truth.wide(rows) - mean) @ basis.T @ basis + mean
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -1, -2, -4])
def test_the_channels_may_lie_along_any_axis(axis, tmp_path):
    cubes = CUBES.movedim(-1, axis).contiguous()
    learned(es.Layer("layer", axis=axis), cubes).save(tmp_path / "result")
    result = es.load(tmp_path / "result")
    assert_is_pca(result["layer"], ROWS)
    assert_is_rebuilt(applied(result, cubes).movedim(axis, -1).flatten(0, -2), ROWS)


def test_a_given_axis_overrides_the_kind_of_module():
    model, rows = nn.Sequential(nn.MaxPool1d(1)), ROWS.view(48, 12, 12)
    with es.attach(model, es.Layer("0", axis=-1), RANK) as tap:
        model(rows)
    assert_is_pca(tap.result()["0"], ROWS)


def test_an_ambiguous_shape_asks_for_the_axis():
    with pytest.raises(ValueError, match=r"either axis could be its channels.*axis=\.\.\."):
        learned("layer", CUBES)


@pytest.mark.parametrize("axis", [4, -5])
def test_an_axis_that_is_not_there(axis):
    with pytest.raises(ValueError, match=f"has no axis {axis}"):
        learned(es.Layer("layer", axis=axis), CUBES)


def test_apply_refuses_another_width_along_the_axis():
    result = learned(es.Layer("layer", axis=1), CUBES)
    with pytest.raises(ValueError, match="has 5 channels, where it had 12"):
        applied(result, CUBES[:, :5])


@pytest.mark.parametrize(("on", "name"), [("output", "layer:1"), ("input", "layer:input:1")])
def test_an_index_counts_only_tensors(on, name):
    values = OTHER, None, {"note": "text", "rows": ROWS}
    result = learned(es.Layer("layer", on=on, index=1), *values)
    assert list(result) == [name]
    assert_is_pca(result[name], ROWS)
    first, nothing, last = applied(result, *values)
    assert first is OTHER
    assert nothing is None
    assert last["note"] == "text"
    assert_is_rebuilt(last["rows"], ROWS)


def test_two_tensors_of_one_module_are_two_streams():
    result = learned(["layer", es.Layer("layer", index=1)], OTHER, ROWS)
    assert_is_pca(result["layer"], OTHER)
    assert_is_pca(result["layer:1"], ROWS)
    for found, rows in zip(applied(result, OTHER, ROWS), (OTHER, ROWS), strict=True):
        assert_is_rebuilt(found, rows)


@pytest.mark.parametrize("index", [2, -1])
def test_an_index_that_is_not_there(index):
    with pytest.raises(ValueError, match=f"has 2 tensors there, so none has index {index}"):
        learned(es.Layer("layer", index=index), OTHER, ROWS)


def test_apply_refuses_a_module_that_lacks_the_index():
    result = learned(es.Layer("layer", index=1), OTHER, ROWS)
    with pytest.raises(ValueError, match="none has index 1"):
        applied(result, ROWS)


def test_unequal_parts_leave_the_other_channels_alone():
    result = learned(es.Layer("layer", parts={"v": (7, 11), "k": (1, 6)}), ROWS)
    assert sorted(result) == ["layer.k", "layer.v"]
    rebuilt = applied(result, given := ROWS.clone())
    for name, part in {"layer.k": slice(1, 6), "layer.v": slice(7, 11)}.items():
        assert_is_pca(result[name], ROWS[:, part])
        assert_is_rebuilt(rebuilt[:, part], ROWS[:, part])
    assert torch.equal(rebuilt[:, [0, 6, 11]], ROWS[:, [0, 6, 11]])
    assert torch.equal(given, ROWS)


def test_an_index_an_axis_parts_and_heads_together():
    layer = es.Layer("layer", index=1, axis=1, parts={"k": (0, 4), "v": (4, 12)}, head_width=4)
    result = learned(layer, OTHER, cubes := CUBES.movedim(-1, 1))
    assert sorted(result) == ["layer:1.k.0", "layer:1.v.0", "layer:1.v.1"]
    rebuilt = applied(result, OTHER, cubes)[1].movedim(1, -1).flatten(0, -2)
    for name, found, rows in zip(
        sorted(result), rebuilt.split(4, 1), ROWS.split(4, 1), strict=True
    ):
        assert_is_pca(result[name], rows)
        assert_is_rebuilt(found, rows)


@pytest.mark.parametrize(
    ("part", "head_width"),
    [((8, 13), None), ((-4, 12), None), ((5, 5), None), ((6, 2), None), ((0, 7), 4)],
)
def test_a_part_that_does_not_fit(part, head_width):
    with pytest.raises(ValueError, match=f"channels {part[0]}–{part[1]} of 12 do not split"):
        learned(es.Layer("layer", parts={"k": part}, head_width=head_width), ROWS)


def test_a_part_narrower_than_the_rank_is_named():
    with pytest.raises(ValueError, match=r"'layer\.v': rank 2 is above the rows' width of 1"):
        learned(es.Layer("layer", parts={"k": (0, 11), "v": (11, 12)}), ROWS)


def test_apply_refuses_parts_of_a_layer_with_another_width():
    result = learned(es.Layer("layer", parts={"k": (0, 4)}), ROWS)
    with pytest.raises(ValueError, match="has 7 channels, where it had 12"):
        applied(result, OTHER)
