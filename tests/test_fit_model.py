import json

import numpy as np
import pytest

import eigenstream as es
from tests import truth
from tests.models import WORDS, gpt2, recorded, save_gpt2, tokens
from tests.processes import call, run

DOCUMENTS = [tokens(3 + seed % 50, seed=seed) for seed in range(200)]
FLAGS = "fit", "--model", "model", "--rank", 3, "--out", "out", "--seq-len", 32


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_gpt2("model")
    texts = [" ".join(WORDS[token] for token in document) for document in DOCUMENTS]
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    (tmp_path / "text.txt").write_text("\n".join(texts))


def test_workers_read_every_token_once():
    run(
        *FLAGS,
        "--text",
        "text.jsonl",
        "--layers",
        "h.*.mlp.c_proj",
        "--on",
        "input",
        "--workers",
        2,
    ).succeeded()
    model, result = gpt2(), es.load("out")
    pieces = [piece for document in DOCUMENTS for piece in document.split(32)]
    rows = recorded(
        model.transformer.h[1].mlp.act, lambda: [model(piece[None]) for piece in pieces]
    )
    assert result["h.1.mlp.c_proj:input"].count == len(rows)
    np.testing.assert_allclose(
        result["h.1.mlp.c_proj:input"].explained_variance, truth.pca(rows, 3)[0], rtol=1e-4
    )
    before = model(pieces[9][None]).logits
    with es.apply(model, result):
        assert not model(pieces[9][None]).logits.allclose(before)


def test_a_token_budget_over_plain_text():
    flags = "--max-tokens", 1000, "--skip-first", 1, "--dtype", "bfloat16"
    call(*FLAGS, "--text", "text.txt", "--layers", "h.0", *flags).succeeded()
    assert es.load("out")["h.0"].count == 1000 - 32


def test_bad_input():
    call(*FLAGS, "--text", "text.txt", "--layers", "h.7").refused("nearest are h.")
    call(*FLAGS, "--text", "text.jsonl", "--layers", "h.0", "--field", "body").refused(
        "line 1 has no"
    )
    call(*FLAGS, "--text", "text.txt", "--layers", "h.0", "--seq-len", 65).refused(
        "at most 64 tokens"
    )
    call(*FLAGS, "--text", "text.txt", "--layers", "h.0", "--model", ".").refused(
        "cannot load the model"
    )
