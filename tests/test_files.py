"""Row files in the forms that people save them, and result files."""

import gzip
import io
import pickle
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch

import eigenstream as es
from eigenstream.core.errors import InputError
from eigenstream.store.formats import open_rows, open_table
from eigenstream.store.formats.base import Selection, Source, Spelling
from eigenstream.store.locations import filesystem, locate
from tests.buckets import Storage, pointed_at, serving
from tests.forms import FORMS, FRAME, LABELS, ROWS, WHOLE, WIDE, parquet, read_all, tensors
from tests.processes import call


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's [a] *folder*")

    def save(name):
        if not (folder / name).exists():
            FORMS[name](folder / name)
        return folder / name

    return save


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_every_row_once(saved, small_blocks, name):
    for shards, shuffled in [(1, False), (4, False), (20 if "npy" in name else 3, True)]:
        np.testing.assert_array_equal(read_all(saved(name), shards=shards, shuffled=shuffled), ROWS)


@pytest.fixture
def small_blocks(monkeypatch):
    """So that rows span blocks, and shards start within them."""
    for module in ("laid", "chunked", "tabular", "parquet"):
        monkeypatch.setattr(f"eigenstream.store.formats.{module}.BLOCK_VALUES", 20)
    monkeypatch.setattr("eigenstream.store.formats.csv._BLOCK", 1500)
    monkeypatch.setattr("eigenstream.store.formats.parquet._FEW_COLUMNS", 1)
    monkeypatch.setattr("eigenstream.store.formats.parquet._SLAB", 2000)


@pytest.mark.parametrize("name", [name for name in FORMS if name.startswith("plain")])
def test_a_file_goes_to_another_process_in_the_middle_of_a_read(saved, name):
    file, out = open_rows(Source(saved(name)), Selection()), torch.empty(100, 6)
    file.read([(0, 100)], out)
    pickle.loads(pickle.dumps(file)).read([(100, 200)], out)
    np.testing.assert_array_equal(out, ROWS[100:200])


@pytest.mark.parametrize("kind", ["i1", "u2", "u4", "i8", "u8", ">i2"])
def test_integers_are_rows(tmp_path, kind):
    np.save(tmp_path / "a.npy", WHOLE.astype(kind))
    parquet(WHOLE.tolist(), row_group_size=33)(tmp_path / "b.parquet")
    np.c_[np.full((210, 1), 6, "<i4").view("u1"), WHOLE.astype("u1")].tofile(tmp_path / "c.bvecs")
    np.testing.assert_array_equal(read_all(tmp_path, shards=2), np.tile(WHOLE, (3, 1)))


def test_a_dataset_from_save_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")

    columns = {"text": LABELS, "input_ids": WHOLE, "embedding": ROWS}
    encoded = datasets.Dataset.from_dict(columns).class_encode_column("text")
    encoded.save_to_disk(tmp_path, num_shards=3)
    table = open_table(Source(next(tmp_path.glob("*.arrow"))))
    assert (table.class_names("text"), table.class_names("embedding")) == (("cat", "dog"), ())
    np.testing.assert_array_equal(read_all(tmp_path, shards=2), ROWS)


def test_every_format_from_object_storage(saved, tmp_path, monkeypatch):
    names = [name for name in FORMS if name.startswith(("plain", "wide", "fortran", "transposed"))]
    with serving(storage := Storage()) as url, pointed_at(url):
        fs, _ = filesystem(locate("s3://forms"))
        fs.mkdir("forms")
        for name in names:
            own = saved(name)
            for file in filter(Path.is_file, [own, *own.rglob("*")]):
                fs.pipe_file(f"forms/{file.relative_to(own.parent)}", file.read_bytes())
            storage.requests.clear()
            np.testing.assert_array_equal(read_all(f"s3://forms/{name}", shards=2), ROWS, name)
            assert own.is_dir() or sum(bool(span) for _, _, span in storage.requests) == 1, name
        monkeypatch.setattr("eigenstream.store.formats.parquet._FEW_COLUMNS", 1)
        monkeypatch.setattr("eigenstream.store.formats.parquet._SLAB", 2000)
        np.testing.assert_array_equal(read_all("s3://forms/wide.parquet", shards=2), ROWS)
        es.PCA(3).fit(ROWS).result().save(tmp_path / "basis")
        out = "s3://forms/codes.parquet"
        assert call("transform", tmp_path / "basis", "s3://forms/plain.csv", "--out", out).code == 0
        assert pd.read_parquet(io.BytesIO(fs.cat_file(out))).label.tolist() == LABELS.tolist()


def test_folders_and_globs_go_in_natural_order_and_skip_bookkeeping(tmp_path):
    folder = tmp_path / "rows [1]"
    folder.mkdir()
    for number, part in zip((2, 3, 10, 11), np.split(ROWS, [7, 7, 100]), strict=True):
        np.save(folder / f"part-{number}.npy", part.astype("f8" if number == 10 else "f4"))
    for junk in ("._part-2.npy", "_SUCCESS", "README.md"):
        (folder / junk).write_text("junk")
    for pattern in (folder, tmp_path / "*" / "part-*.npy"):
        np.testing.assert_array_equal(read_all(pattern, shards=3, shuffled=True), ROWS)
    with pytest.raises(InputError, match="given twice"):
        read_all(folder, folder / "part-2.npy")


def test_two_candidates_need_a_name(tmp_path):
    tensors(a=torch.zeros(3, 2), b=torch.tensor(ROWS))(path := tmp_path / "two.safetensors")
    with pytest.raises(InputError, match="--column with one of a, b"):
        read_all(path)
    np.testing.assert_array_equal(read_all(path, column="b"), ROWS)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([1.0], "row 209 has 1 numbers, not 6"),
        (None, "row 209 has no vector"),
        ([None] * 6, "row 209 has a missing"),
    ],
)
def test_ragged_parquet_names_the_row(tmp_path, last, message):
    parquet([*ROWS[:-1].tolist(), last], row_group_size=50)(tmp_path / "rows.parquet")
    with pytest.raises(InputError, match=message):
        read_all(tmp_path / "rows.parquet")


def save_table(frame, path):
    if path.suffix == ".csv":
        lists = {
            name: frame[name].map(np.ndarray.tolist) for name in frame if is_vector(frame[name])
        }
        frame.assign(**lists).to_csv(path, index=False)
    else:
        (frame.to_parquet if path.suffix == ".parquet" else frame.to_feather)(path)
    return path


def is_vector(column):
    return isinstance(column.iloc[0], np.ndarray)


TOKENS = list(np.arange(840).reshape(210, 4))
NAMED = WIDE.set_axis(["age", "height", "mass", "pulse", "reach", "speed"], axis=1)
UNNAMED = pd.DataFrame(np.c_[ROWS, np.arange(210) % 2]).rename(columns=str)
TABLES = ["t.parquet", "t.feather", "t.csv"]


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    ("frame", "column"),
    [
        (WIDE.assign(input_ids=TOKENS), None),
        (WIDE.assign(id=range(210), label=1.0, docId=3, text="a, b"), None),
        (WIDE[WIDE.columns[::-1]], None),
        (FRAME.assign(input_ids=TOKENS, x1=0.5, x2=0.5), None),
        (WIDE.assign(example_id=1, edition="first"), "e*"),
        (WIDE.assign(epoch=3), "e0:e5"),
        (NAMED.assign(id=range(210), name="x"), "*"),
        (NAMED.assign(price=0.5), "age:speed"),
        (NAMED.rename(columns={"mass": "body_mass_index"}).assign(row_index=1, uuid=2), "*"),
        (NAMED[NAMED.columns[::-1]], tuple(NAMED.columns)),
        (UNNAMED, "0:5"),
        (WIDE.add_prefix("layer:"), None),
        (WIDE.rename(columns={"e0": "a:b*'"}), ("a:b*'", "e1:e5")),
    ],
)
def test_the_rows_among_other_columns(tmp_path, name, frame, column):
    np.testing.assert_array_equal(read_all(save_table(frame, tmp_path / name), column=column), ROWS)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (NAMED.assign(price=0.5), "in doubt.* age:price"),
        (WIDE.assign(year=2020), "in doubt.* e0:e5"),
        (WIDE.assign(pieces=TOKENS), "in doubt.* pieces, e0:e5"),
        (NAMED.assign(pieces=TOKENS), "in doubt"),
        (pd.DataFrame({"v": ["[[1.5]]"] * 3, "score": 0.5}), "save vectors as flat lists"),
        (NAMED.assign(box=list(ROWS[:, :4])), "in doubt.* box, age:speed"),
        (NAMED.assign(doc_id=1, dose=0.5), r"in doubt.* '\*'"),
        (UNNAMED.assign(**{"6": np.nan}), "column 6 holds whole numbers or none"),
        (WIDE.assign(box=list(ROWS[:, :4])), "in doubt.* box, e0:e5"),
        (FRAME.assign(other=list(ROWS)), "in doubt.* other, v"),
        (pd.DataFrame({"input_ids": TOKENS, "id": 1}), "in doubt.* input_ids"),
        (pd.DataFrame({"attention_mask": list(np.ones((9, 4), "i1"))}), "in doubt"),
        (UNNAMED, "column 6 holds whole numbers.* 0:6 for all, or 0:5"),
        (WIDE.assign(e3="none"), "column 'e3' holds neither numbers"),
    ],
)
def test_doubtful_columns_are_refused_with_the_choices(tmp_path, name, frame, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_all(save_table(frame, tmp_path / name))


@pytest.mark.parametrize("name", TABLES)
def test_a_target_is_never_a_feature(tmp_path, name):
    path = save_table(WIDE.assign(e6=0.5), tmp_path / name)
    for column in (None, "e*"):
        np.testing.assert_array_equal(read_all(path, column=column, beside=("e6", "other")), ROWS)


def test_files_are_aligned_by_name_or_refused(tmp_path):
    first = save_table(NAMED[:100], tmp_path / "a.parquet")
    second = save_table(NAMED[100:][NAMED.columns[::-1]], tmp_path / "b.csv")
    np.testing.assert_array_equal(read_all(first, second, column="*"), ROWS)
    save_table(NAMED[100:].rename(columns={"age": "year"}), second)
    with pytest.raises(InputError, match=r"b.csv and .*a.parquet .* only one has age, year"):
        read_all(first, second, column="*")
    save_table(FRAME, first), save_table(FRAME.rename(columns={"v": "title"}), second)
    np.testing.assert_array_equal(read_all(first, second), np.tile(ROWS, (2, 1)))


@pytest.mark.parametrize("name", TABLES)
def test_an_empty_part_is_read(tmp_path, name):
    save_table(FRAME, tmp_path / f"0{name}")
    empty, path = FRAME[FRAME.id < 0], tmp_path / f"1{name}"
    {"t.csv": empty.to_csv, "t.parquet": empty.to_parquet, "t.feather": empty.to_feather}[name](
        path
    )
    np.testing.assert_array_equal(read_all(tmp_path), ROWS)


@pytest.mark.parametrize("form", ["v.parquet", "v.feather", "v.csv", "w.parquet", "w.csv", "x.npy"])
def test_missing_rows_are_flagged_or_refused(tmp_path, form):
    gone, path = np.isin(np.arange(210), [0, 1, 77, 209]), tmp_path / form
    holed = np.where(gone[:, None], np.nan, ROWS)
    if form == "x.npy":
        np.save(path, holed)
    else:
        cells = [None if null else row for null, row in zip(gone, ROWS.tolist(), strict=True)]
        frame = FRAME.assign(v=cells) if form[0] == "v" else pd.DataFrame(holed).add_prefix("e")
        save_table(frame, path)
        with pytest.raises(InputError, match=r"row 0 has no .*--skip-missing"):
            read_all(path)
    out = torch.empty(210, 6)
    flags = open_rows(Source(path), Selection(skip_missing=True)).read([(0, 210)], out)
    np.testing.assert_array_equal(flags, gone)
    np.testing.assert_array_equal(out, np.nan_to_num(holed))


def test_a_part_with_no_vector_takes_the_others_width(tmp_path):
    save_table(FRAME[:9].assign(v=None), tmp_path / "0.parquet")
    save_table(FRAME, tmp_path / "1.parquet")
    found = read_all(tmp_path, skip_missing=True)
    np.testing.assert_array_equal(found, np.r_[np.zeros((9, 6)), ROWS])


@pytest.mark.parametrize("name", [name for name in FORMS if name.startswith("plain")])
def test_labels_beside_the_rows(saved, small_blocks, name):
    table = open_table(Source(saved(name), {"year": "2024", "site": None}))
    if "label" not in table.names:
        np.testing.assert_array_equal(np.concatenate(list(table.values("values", 7))), ROWS[7:])
    else:
        labels = np.ma.concatenate(list(table.values("label", 7))).tolist()
        numeric = name.endswith(("pt", "safetensors"))
        assert labels == ((LABELS == "cat") if numeric else LABELS)[7:].tolist()
    assert table.count("year") == 210
    assert np.ma.concatenate(list(table.values("year", 200))).tolist() == ["2024"] * 10
    assert np.ma.concatenate(list(table.values("site", 208))).tolist() == [None] * 2


def test_a_table_gives_nulls_categories_lists_and_its_index(tmp_path):
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(["a", None, "b"]),
            "big": pd.array([2**62 + 1, None, 3], "Int64"),
            "flags": [[0, 1], None, [1, 1]],
        },
        pd.RangeIndex(10, 16, 2, name="id"),
    )
    frame.to_parquet(tmp_path / "t.parquet")
    table = open_table(Source(tmp_path / "t.parquet"))
    assert {name: np.ma.concatenate(list(table.values(name))).tolist() for name in table.names} == {
        "kind": ["a", None, "b"],
        "big": [2**62 + 1, None, 3],
        "flags": [[0, 1], [None, None], [1, 1]],
        "id": [10, 12, 14],
    }


@pytest.mark.parametrize(
    ("text", "header", "cells"),
    [
        (b"label\nNA\n\n007\n\n", None, {"label": ["NA", None, "007"]}),
        (b"class 1\nclass 2\n", False, {"0": ["class 1", "class 2"]}),
        (b'5,"a\nb"\n6,#c\n', None, {"0": ["5", "6"], "1": ["a\nb", "#c"]}),
        (b";y\n0;0,53\n1;0,2\n", None, {"Unnamed: 0": ["0", "1"], "y": ["0.53", "0.2"]}),
        (b",0\n0,1\n1,0\n", None, {"Unnamed: 0": ["0", "1"], "0": ["1", "0"]}),
        (b"0,1\n1,0.5\n", False, {"0": ["0", "1"], "1": ["1", "0.5"]}),
        (b"\xef\xbb\xbfy\r\na\r\nb\r\n\r\n", None, {"y": ["a", "b"]}),
        (b"id;y\n1;0,5\n2;1,5\n", None, {"id": ["1", "2"], "y": ["0.5", "1.5"]}),
    ],
)
def test_csv_cells_are_text(tmp_path, text, header, cells):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text))
    rows = Selection(spelling=Spelling(separator=";", decimal=","))  # which settle only doubts
    table = open_table(Source(tmp_path / "t.csv.gz"), header, rows)
    assert {
        name: np.ma.concatenate(list(table.values(name))).tolist() for name in table.names
    } == cells


def test_a_result_is_plain_safetensors_and_comes_back_whole(tmp_path):
    subspace = es.PCA(3).fit(ROWS).subspace_
    head = es.MemoryClassifier(subspace=subspace).fit(ROWS, ["a", "b", "c"] * 70).head_
    es.Result({"../odd\nname": subspace, "head": head}).save(path := tmp_path / "result")
    assert torch.equal(safetensors.torch.load_file(path)["head/weight"], head.weight)
    assert list(es.load(path)) == ["../odd\nname", "head"]
    np.testing.assert_array_equal(es.load(path)["head"].predict(ROWS), head.predict(ROWS))
    assert es.load(path)["../odd\nname"].fingerprint == subspace.fingerprint
    assert [found.name for found in tmp_path.iterdir()] == ["result"]


@pytest.mark.parametrize("name", TABLES)
def test_several_columns_come_from_one_reader(tmp_path, small_blocks, monkeypatch, name):
    table = open_table(Source(save_table(WIDE.assign(t=LABELS), tmp_path / name), {"year": "24"}))
    asked, batches = [], table.batches
    monkeypatch.setattr(table, "batches", lambda *given: asked.append(given) or batches(*given))
    last, year, label = map(np.hstack, zip(*table.columns(["e5", "year", "t"]), strict=True))
    np.testing.assert_array_equal(last.astype(float), ROWS[:, 5])
    assert (year.tolist(), label.tolist(), len(asked)) == (["24"] * 210, LABELS.tolist(), 1)


def test_a_partition_is_as_long_as_rows_of_several_axes(saved):
    file = open_rows(Source(saved("axes.npy"), {"year": "2024"}), Selection())
    assert (file.leading, file.table.count("year")) == ((5, 6, 7), 210)


def test_an_empty_part_has_an_empty_index(tmp_path):
    WIDE[:0].rename_axis("id").to_parquet(tmp_path / "t.parquet")
    assert not list(open_table(Source(tmp_path / "t.parquet")).values("id"))


@pytest.mark.parametrize("name", TABLES)
def test_flags_are_features_and_columns_left_out_are_named(tmp_path, name):
    path = save_table(NAMED.assign(is_cat=LABELS == "cat", y=0.5, doc_id=1), tmp_path / name)
    np.testing.assert_array_equal(read_all(path, column="*"), np.c_[ROWS, LABELS == "cat"])
    described = open_rows(Source(path), Selection("*")).description
    assert described == "7 columns, 'age' to 'is_cat', without 'y', 'doc_id'"


def test_uuids_are_text(tmp_path):
    own = uuid.UUID(int=7)
    parquet(pa.array([own.bytes, None] * 105, pa.uuid()))(tmp_path / "t.parquet")
    table = open_table(Source(tmp_path / "t.parquet"))
    assert np.ma.concatenate(list(table.values("v"))).tolist() == [str(own), None] * 105


def test_a_batch_too_large_to_hold_is_mapped(saved, monkeypatch):
    monkeypatch.setattr("eigenstream.store.formats.arrow._HELD", 100)
    np.testing.assert_array_equal(read_all(saved("plain.arrow"), shards=2), ROWS)


def test_columns_of_unlike_integers_keep_their_values(tmp_path):
    frame = pd.DataFrame({"e0": np.array([2**63, 1], "u8"), "e1": np.array([-1, 1], "i1")})
    assert read_all(save_table(frame, tmp_path / "t.parquet")).tolist() == [[2**63, -1], [1, 1]]
