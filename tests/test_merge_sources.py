"""Summaries of a model's layers, of named flags, and of files in object storage."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import eigenstream as es
from tests import buckets, truth
from tests.models import WORDS, assert_is_pca, gpt2, recorded, save_gpt2, tokens
from tests.months import drifting
from tests.processes import call
from tests.test_identity import after_the_first_piece

MONTHS = drifting(24, 200)
DOCUMENTS = [tokens(5 + seed % 20, seed=seed) for seed in range(60)]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def write_text(name, documents):
    texts = (" ".join(WORDS[token] for token in ids) for ids in documents)
    records = ({"text": text, "label": len(text) % 2} for text in texts)
    Path(name).write_text("\n".join(map(json.dumps, records)))


def from_model(command, name, *flags, model="model"):
    flags = "--model", model, "--text", f"{name}.jsonl", "--layers", "h.?.mlp", *flags
    Path(f"{name}.sum").unlink(missing_ok=True)
    return call(command, *flags, "--out", "out", "--summary", f"{name}.sum")


def test_the_layers_of_a_model():
    save_gpt2("model")
    for name, documents in {"a": DOCUMENTS[:20], "b": DOCUMENTS[20:], "all": DOCUMENTS}.items():
        write_text(f"{name}.jsonl", documents)
        from_model("fit", name, "--rank", 3).succeeded()
    call("merge", "a.sum", "b.sum", "--out", "merged").succeeded()
    model, result = gpt2().eval(), es.load("merged")
    assert result.layers == es.load("out").layers
    rows = recorded(
        model.transformer.h[1].mlp,
        lambda: [model(ids[None]) for ids in DOCUMENTS],
    )
    assert_is_pca(result["h.1.mlp"], rows)

    from_model("fit", "b", "--rank", 3, "--skip-first", 1).succeeded()
    call("merge", "a.sum", "b.sum", "--out", "merged").refused("differ in their layers")
    from_model("fit", "b", "--rank", 3, "--prompt", WORDS[5]).succeeded()
    call("merge", "a.sum", "b.sum", "--out", "merged").refused("differ in --prompt")
    with torch.no_grad():
        save_gpt2("tuned")
        torch.nn.utils.vector_to_parameters(
            torch.nn.utils.parameters_to_vector(model.parameters()) * 1.01, model.parameters()
        )
        model.save_pretrained("tuned")
    from_model("fit", "b", "--rank", 3, model="tuned").succeeded()
    call("merge", "a.sum", "b.sum", "--out", "merged").refused("differ in the model")

    for name in ("a", "b", "all"):
        from_model("fit-head", name, "--ridge", 1).succeeded()
    call("merge", "a.sum", "b.sum", "--out", "merged").succeeded()
    for name, head in es.load("merged").items():
        np.testing.assert_allclose(head.weight, es.load("out")[name].weight, atol=1e-6)


def test_a_corpus_that_changes_is_refused():
    save_gpt2("model")
    write_text("a.jsonl", DOCUMENTS)
    with after_the_first_piece(lambda: write_text("a.jsonl", DOCUMENTS[::-1])):
        from_model("fit", "a", "--rank", 3).refused("a.jsonl changed")


def test_flags_keep_their_names_and_order(served):
    def fit(month, names, *more):
        np.save(f"{month}.npy", rows := MONTHS[month])
        pq.write_table(pa.table({"red": rows[:, 0] > 1, "big": rows[:, 1] > 1}), "flags.parquet")
        columns = (flag for name in names for flag in ("--target-column", name))
        flags = "--targets", "flags.parquet", *columns, "--task", "multi-label", "--ridge", 2
        return call("fit-head", f"{month}.npy", *flags, "--out", "out", *more)

    for month, names in enumerate([("red", "big"), ("red", "big"), ("big", "red")]):
        fit(month, names, "--summary", f"{month}.sum").succeeded()
    call("merge", "?.sum", "--out", "out").succeeded()
    head, rows = es.load("out")["data"], np.vstack(MONTHS[:3])
    assert head.labels == ("red", "big")
    weight, _ = truth.ridge(rows, 2.0 * (rows[:, :2] > 1) - 1, 2)
    np.testing.assert_allclose(head.weight, weight, rtol=0, atol=1e-9)

    where = "--server", served[1], "--job", "job", "--expect", 2, "--wait", 0, "--site"
    fit(0, ("red", "big"), *where, "north").refused("waited")
    fit(1, ("big", "red"), *where, "south").refused("another order")


def test_rows_summaries_and_results_at_urls():
    import s3fs

    with buckets.serving(buckets.Storage()) as endpoint, buckets.pointed_at(endpoint):
        (bucket := s3fs.S3FileSystem()).mkdir("months")
        for month in range(2):
            np.save(f"{month}.npy", MONTHS[month])
            bucket.put_file(f"{month}.npy", f"months/{month}.npy")
            files = "--out", f"s3://months/{month}.out", "--summary", f"s3://months/{month}.sum"
            call("fit", f"s3://months/{month}.npy", "--rank", 3, *files).succeeded()
        files = "--out", "s3://months/all.out", "--summary", "s3://months/total"
        call("merge", "s3://months/*.sum", *files).succeeded()
        assert_is_pca(es.load("s3://months/all.out")["data"], torch.tensor(np.vstack(MONTHS[:2])))
        assert not list(Path("state").rglob("job-*"))

        call("fit", "0.npy", "--rank", 3, "--out", "out", "--summary", "local").succeeded()
        call("merge", "s3://months/total", "local", "--out", "out").refused("same rows")
        np.save("0.npy", MONTHS[0][::-1])
        with after_the_first_piece(lambda: bucket.put_file("0.npy", "months/0.npy")):
            call("fit", "s3://months/0.npy", "--rank", 3, "--out", "out").refused("0.npy changed")
