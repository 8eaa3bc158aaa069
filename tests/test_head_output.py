"""`transform` and `show`, on heads."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from matplotlib.figure import Figure
from scipy.special import expit, softmax

import eigenstream as es
from tests.head_commands import (
    FEATURES,
    LABELS,
    NAMES,
    VALUES,
    classifier,
    made_head,
    saved,
    tagger,
    transform,
    write_files,
)
from tests.processes import call


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()


def test_probabilities_come_under_their_classes_names():
    _, scores = classifier(NAMES.tolist())
    expected = softmax(4 * scores, 1)
    said = transform("p.npy", "--probabilities").succeeded().err
    np.testing.assert_allclose(np.load("p.npy"), expected)
    assert json.dumps(NAMES.tolist()) in said
    rows = saved("rows.parquet", {"id": range(1500), NAMES[1]: list(FEATURES), "z": LABELS})
    for source, columns in {rows: ["id", *NAMES, "z"], "rows.npy": list(NAMES)}.items():
        transform("p.parquet", "--probabilities", rows=source).succeeded()
        found = pq.read_table("p.parquet").to_pydict()
        assert list(found) == columns
        np.testing.assert_allclose(np.transpose([found[name] for name in NAMES]), expected)
    saved(rows, {"v": list(FEATURES), NAMES[1]: LABELS})
    transform("p.parquet", "--probabilities", rows=rows).refused("already has a column named 'x=1")
    transform("p.npy", "--probabilities", "--scores").refused("neither --scores")
    made_head(VALUES)
    transform("p.npy", "--probabilities").refused("is a regressor")


def test_a_multi_label_head_writes_flags_or_their_probabilities():
    _, scores = tagger()
    transform("p.parquet").succeeded()
    assert pq.read_table("p.parquet")["prediction"].to_pylist() == (scores > 0).tolist()
    transform("p.npy", "--probabilities").succeeded()
    np.testing.assert_allclose(np.load("p.npy"), expit(2 * scores))


def show(*flags):
    return " ".join(call("show", "head", *flags).succeeded().out.split())


def test_show_gives_a_heads_score_or_says_that_it_has_none():
    classifier(NAMES.tolist(), validation_score=0.875, majority_share=0.5, shortfall=0.012)
    assert f"task classify classes 3: {', '.join(NAMES)}" in show()
    assert "held-out accuracy 87.50% majority share 50.00%" in show()
    assert "did not converge: its penalised loss is about 1.2% above the least" in show()
    made_head(VALUES, ridge=(0.5, 20.0, 300.0), standardised=True, validation_score=-0.25)
    assert "held-out R² -0.2500" in show()
    assert "ridge of each target 0.5, 20, 300 standardised yes" in show()
    head, _ = classifier()
    es.Result({"[/b]": head}).save("head")
    assert "held-out accuracy – majority share –" in show()
    assert "[/b]" in show()
    assert "converge" not in show()


def test_show_gives_layers_in_the_models_order_and_draws_them():
    head, _ = classifier(majority_share=0.4)
    scores = {"wte": 0.5, "h.10": 0.7, "h.2": 0.9, "h.3": None, NAMES[2]: 0.6}
    es.Result({n: replace(head, validation_score=s) for n, s in scores.items()}).save("head")
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
        shown = call("show", "head", "--plot", "depth.png").succeeded().out
    order = ["wte", "h.2", "h.3", "h.10", NAMES[2]]
    rows = [line.split() for line in shown.splitlines()[3:]]
    assert [row[0] for row in rows] == order
    assert [row for row in rows if "best" in row] == [
        ["h.2", "1,500", "12", "90.00%", "40.00%", "best"]
    ]
    (axes,) = save.call_args.args[0].axes
    assert [label.get_text() for label in axes.get_xticklabels()] == order
    drawn = [line.get_ydata() for line in axes.lines]
    np.testing.assert_array_equal(drawn, [[0.5, 0.9, np.nan, 0.7, 0.6], [0.4] * 5])
    es.Result({"a": head, "b": made_head(VALUES, validation_score=0.99)[0]}).save("head")
    assert "best" not in show("--plot", "unlike.png")
