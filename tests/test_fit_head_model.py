"""`fit-head --model`, against scikit-learn on recorded activations."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf
from sklearn.linear_model import Ridge, RidgeClassifier
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import eigenstream as es
from eigenstream.worker.tasks import batches
from eigenstream.worker.tasks.pretrained import Pretrained
from tests import truth
from tests.head_commands import (
    assert_fitted,
    column,
    with_class_label,
    write_files,
)
from tests.models import WORDS, gpt2, recorded, tokens
from tests.processes import call
from tests.slow import place as place_and_push

BOS, EOS = 1, 2
TEXTS = [(3 + tokens(2 + seed % 20, seed=seed) % 47).tolist() for seed in range(90)]
RECORDS = [
    {"text": " ".join(WORDS[i] for i in ids), "label": "abc"[ids[0] % 3], "w": 1 + ids[1] % 4}
    for ids in TEXTS
]
CLASSES, BY_RECORD = column(RECORDS, "label"), column(RECORDS, "w")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer puts markers around a text, and makes two tokens of `w3w4`."""
    gpt2().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    cuts = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split("w", "merged_with_next")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    markers = [("w1", BOS), ("w2", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("w1 $A w2", special_tokens=markers)
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def probe(model, records, *flags):
    if not isinstance(text := records, str):
        Path(text := "text.jsonl").write_text("\n".join(map(json.dumps, records)))
    source = "--model", model, "--text", text, "--layers", "h.*"
    return call("fit-head", *source, "--ridge", 0.01, "--out", "head", *flags)


def activations(sequences, layer=1):
    """Of each sequence run alone, between its markers."""
    body = gpt2().transformer
    runs = (lambda ids=ids: body(torch.tensor([[BOS, *ids, EOS]])) for ids in sequences)
    return [truth.wide(recorded(body.h[layer], run)) for run in runs]


def means(sequences=TEXTS, layer=1):
    return np.array([rows.mean(0) for rows in activations(sequences, layer)])


def assert_probed(judge, stream="h.1"):
    return assert_fitted(judge, stream, tolerance=1e-4)


def relabelled(labels):
    return [record | {"label": label} for record, label in zip(RECORDS, labels, strict=True)]


def test_a_long_document_gives_one_row(model, caplog):
    said = probe(model, RECORDS, "--seq-len", 16, "--weight-field", "w").succeeded().err
    for layer in (0, 1):
        rows = means([ids[:14] for ids in TEXTS], layer)
        head = assert_probed(RidgeClassifier(0.01).fit(rows, CLASSES, BY_RECORD), f"h.{layer}")
    assert head.count == 90
    assert f"truncated {sum(len(ids) > 14 for ids in TEXTS)} of the documents" in caplog.text
    assert "classify, 3 classes; 2 layers, best at h." in said
    assert {path.name for path in Path().iterdir() if path.suffix != ".npy"} == {
        "head",
        "text.jsonl",
    }


def test_documents_with_no_token_that_counts_are_reported(model, tmp_path, caplog):
    """This tokenizer erases a zero-width space, as BERT's does."""
    gpt2().save_pretrained(erasing := tmp_path / "erasing")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace("\u200b", "")
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(erasing)
    records = [*RECORDS, {"text": "\u200b", "label": "a"}, {"text": "w0", "label": "b"}]
    records += [{"text": " ", "label": "a"}, {"text": None, "label": "a"}]
    probe(erasing, records, *(f"--skip-token=w{i}" for i in range(3))).succeeded()
    rows = [own[1:-1].mean(0) for own in activations(TEXTS)]
    assert assert_probed(RidgeClassifier(0.01).fit(rows, CLASSES)).count == 90
    assert "left out 2 of the documents" in caplog.text
    assert (
        "skipped 2 of the records, which have no text; the first is text.jsonl: line 93"
        in caplog.text
    )


def test_workers_pool_parquet_records_through_a_server(model, served):
    labels = [len(ids) / 4 for ids in TEXTS]
    pq.write_table(pa.Table.from_pylist(relabelled(labels)), "text.parquet")
    probe(model, "text.parquet", "--pool=last", "--server", served[1]).succeeded()
    head = assert_probed(Ridge(0.01).fit(last := [own[-1] for own in activations(TEXTS)], labels))
    saved_first = es.MemoryRegressor(ridge=0.01).fit(np.array(last), labels).head_
    assert head.validation_score == pytest.approx(saved_first.validation_score, abs=1e-3)
    flags = "--pool=first", "--skip-first=1", "--server", served[1], "--workers", 2
    probe(model, "text.parquet", *flags, "--reveal-rare-rows").succeeded()
    assert_fitted(Ridge(0.01).fit([rows[1] for rows in activations(TEXTS)], labels), "h.1", 1e-3)


def test_a_words_label_goes_to_its_first_token(model, caplog):
    """Every third word has two tokens, and a long list goes on in a second sequence."""
    records, rows, labels = [], [], []
    for ids in TEXTS:
        firsts = [place for place in range(len(ids)) if place % 4 != 3]
        words = ["".join(WORDS[i] for i in word) for word in np.split(ids, firsts[1:])]
        tags = [-100 if ids[place] % 5 == 0 else "OBI"[ids[place] % 3] for place in firsts]
        records.append({"words": ["", *words], "tags": ["O", *tags]})
        pieces = activations([[7, *ids[first : first + 11]] for first in range(0, len(ids), 11)])
        own = np.concatenate([piece[2:-1] for piece in pieces])[firsts]
        rows += [row for row, tag in zip(own, tags, strict=True) if tag != -100]
        labels += [tag for tag in tags if tag != -100]
    flags = "--field", "words", "--label-field", "tags", "--seq-len", 14, "--prompt", "w7 "
    probe(model, records, *flags).succeeded()
    assert assert_probed(RidgeClassifier(0.01).fit(rows, labels)).count == len(rows)
    assert "left out 90 of the words" in caplog.text
    probe(model, records, *flags, "--pool", "mean").refused("--pool is for a label a document")
    records[4]["tags"].pop()
    probe(model, records, *flags).refused("text.jsonl: line 5 has 6 words but 5 labels")


def test_a_class_label_must_mean_one_thing(model):
    one = with_class_label("a.parquet", {"text": ["w3", "w4"], "label": [0, -1]}, ["x", "y"])
    other = with_class_label("b.parquet", {"text": ["w5", "w6"], "label": [0, 1]}, ["y", "z"])
    probe(model, one).refused("a.parquet: row 1 has no label")
    probe(model, one, "--text", other).refused("b.parquet numbers its classes 'y', 'z'")


def test_lists_of_names_are_flags(model):
    flags = np.array([[ids[0] % 2, ids[0] % 3 == 0, ids[1] % 2] for ids in TEXTS])
    judge = RidgeClassifier(0.01).fit(means(), flags)
    names = [np.array(list("xyz"))[row > 0].tolist()[::-1] for row in flags]
    for labels, expected in ((names, ("x", "y", "z")), (flags.tolist(), (0, 1, 2))):
        probe(model, relabelled(labels), "--task", "multi-label").succeeded()
        assert assert_probed(judge).labels == expected
        probe(model, relabelled(labels)).refused("line 1 has .*list.* --task multi-label")


@pytest.mark.parametrize("budget", [None, 400])
def test_classes_are_balanced_over_the_documents_that_are_read(model, budget):
    flags = ["--max-tokens", budget] if budget else []
    probe(model, RECORDS, "--class-weight", "balanced", *flags).succeeded()
    read = (np.cumsum([len(ids) + 2 for ids in TEXTS]) <= (budget or np.inf)).sum()
    judge = RidgeClassifier(0.01, class_weight="balanced")
    assert assert_probed(judge.fit(means(TEXTS[:read]), CLASSES[:read])).count == read


def test_each_layer_goes_through_its_own_basis(model):
    pq.write_table(pa.Table.from_pylist(RECORDS), "text.parquet")
    source = "--model", model, "--text", "text.parquet", "--rank", 5, "--out", "basis"
    call("fit", *source, "--layers", "h.*").succeeded()
    probe(model, RECORDS, "--basis", "basis").succeeded()
    codes = es.load("basis")["h.1"].transform(torch.tensor(rows := means()))
    head = assert_probed(judge := RidgeClassifier(0.01).fit(codes, CLASSES))
    np.testing.assert_array_equal(head.predict(rows), judge.predict(codes))
    call("fit", *source, "--layers", "h.0").succeeded()
    probe(model, RECORDS, "--basis", "basis").refused("--basis has 'h.0', but not 'h.1'")


def test_an_interrupted_probe_resumes(model, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_TOKENS", 200)
    run, sizes = Pretrained.run, []

    def failing_once(self, batch):
        sizes.append(len(batch))
        if len(sizes) == 5:
            raise OSError("the power failed")
        run(self, batch)

    monkeypatch.setattr(Pretrained, "run", failing_once)
    monkeypatch.setattr("eigenstream.worker.tasks.shards.Shard.place", place_and_push)
    probe(model, RECORDS).refused("the power failed")
    probe(model, "text.jsonl").succeeded()
    assert assert_probed(RidgeClassifier(0.01).fit(means(), CLASSES)).count == 90
    assert sum(sizes[1:4]) + sum(sizes[6:]) == 90  # each run begins with a trial


@pytest.mark.parametrize(
    ("label", "odd", "flags", "message"),
    [
        ("a", None, "", "text.jsonl: line 1 has no label under 'label'"),
        ("a", " ", "", "line 1 has ' ', which cannot be a label"),
        ("a", 3, "", "line 1 has a label that is an integer, but text.jsonl: line 2 has .* text"),
        (1, 0.5, "", "line 1 has a label that is a float, .* pass --task"),
        (1, 0.5, "--task classify", "line 1 has 0.5, which cannot be a label"),
        (1.0, 0.0, "", "floats, yet all are whole; pass --task"),
        ("a", "A ", "", "line 2 has 'a', and text.jsonl: line 1 has 'A '"),
        (0.5, float("nan"), "", "line 1 has nan"),
        ("a", -100, "", "of one class, 'a'"),
        ([0, 1, 1], [1, 0], "--task multi-label", "line 1 has 2 flags, but"),
        ([0, 1, 1], [1, 0, 2], "--task multi-label", "2 is no flag"),
        ("a", "b", "--label-field y", "no label under 'y'; see --label-field"),
        ("a", "b", "--weight-field text", "line 1 has a negative or unusable weight"),
        ("a", "b", "--class-weight c=2", "names 'c', which is none of the labels 'a', 'b'"),
        ("a", "b", "--max-tokens 5", "within --max-tokens has a single label"),
        ("a", "b", "--loss cross-entropy", "--model makes one"),
        ("a", "b", "--sample-weight weights.npy", "--sample-weight is for row files"),
    ],
)
def test_bad_records_and_flags_are_refused(model, label, odd, flags, message):
    probe(model, relabelled([odd, *[label] * 89]), *flags.split()).refused(message)
