"""`transform` keeps what stands beside the rows, and keeps it in line with them."""

import shutil
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import eigenstream as es
from eigenstream.store.formats import open_rows
from eigenstream.store.formats.base import Selection, Source
from tests.forms import FORMS, FRAME, LABELS, LISTS, ROWS, WIDE
from tests.processes import call

PCA = es.PCA(3).fit(ROWS)
CODES = (ROWS.astype(float) - ROWS.mean(0, float)) @ PCA.components_.T.astype(float)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PCA.result().save("basis")
    (tmp_path / "in").mkdir()


def transformed(*arguments, column="v", rows=slice(None)):
    """The other columns, once the codes are found right."""
    outcome = call("transform", "basis", *arguments, "--out", "out.parquet")
    assert outcome.code == 0, outcome.err
    found = pq.read_table("out.parquet").to_pydict()
    np.testing.assert_allclose(found.pop(column), CODES[rows], atol=1e-4)
    return found


@pytest.mark.parametrize("save", ["to_parquet", "to_feather"])
@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(5000, 5420, 2, name="key"),
        pd.RangeIndex(210, name="key"),
        pd.RangeIndex(7, 217),
        pd.Index([f"doc {n}" for n in range(210)], name="key"),
    ],
)
def test_a_pandas_index_is_kept(save, index):
    getattr(FRAME[["v"]].set_axis(index), save)(name := f"rows.{save[3:]}")
    assert transformed(name) == {index.name or "__index_level_0__": index.tolist()}


def test_parts_of_a_frame_keep_their_places_in_it():
    for number, part in enumerate(
        [FRAME[:50], FRAME[[False] * 50 + [True, True, False] * 53 + [True]]]
    ):
        part[["v"]].to_parquet(f"in/{number}.parquet")
    kept = [*range(50), *part.index]
    assert transformed("in", rows=kept) == {"__index_level_0__": kept}


def test_partitions_are_kept():
    FRAME.assign(year=2024).to_parquet("in", partition_cols=["year", "label"])
    order = np.argsort(LABELS, kind="stable")
    found = transformed("in", rows=order)
    assert found == {"id": (5000 + order).tolist(), "year": [2024] * 210, "label": sorted(LABELS)}


@pytest.mark.parametrize("nothing", [None, np.nan])
def test_a_column_of_nulls_takes_the_other_parts_type(nothing):
    FRAME[:50].assign(label=nothing).to_parquet("in/0.parquet", index=False)
    FRAME[50:99].astype({"label": "category"}).to_parquet("in/1.parquet", index=False)
    FRAME[99:][["v", "label", "id"]].to_parquet("in/2.parquet", index=False)
    assert transformed("in") == {"id": FRAME.id.tolist(), "label": [None] * 50 + list(LABELS[50:])}
    FRAME[:50].assign(label=1).to_parquet("in/0.parquet", index=False)
    call("transform", "basis", "in", "--out", "out.parquet").refused("'label' is .*, not int64")


def test_csv_columns_are_numbers_only_if_nothing_is_lost():
    beside = {
        "id": list(range(210)),
        "label": [*map(str, range(209)), "007"],
        "y": [1.0] * 208 + [0.5, 1e-7],
        "a_id": ["250.0", "250.00"] * 105,
        "b_id": ["250", "250.0"] * 105,
        "c_id": ["12E4", "1"] * 105,
        "d_id": ["123456789012345678"] * 209 + ["0.5"],
    }
    WIDE.assign(**beside).to_csv("rows.csv", index=False)
    assert transformed("rows.csv", column="vector") == beside


def test_a_partition_is_an_integer_or_text():
    versions = ["1.1"] * 100 + ["1.10"] * 110
    FRAME[["v"]].assign(version=versions).to_parquet("in", partition_cols=["version"], index=False)
    assert transformed("in") == {"version": versions}


def test_a_results_columns_are_found_by_name():
    names = ["age", "height", "mass", "pulse", "reach", "speed"]
    PCA.result().named(names).save("basis")
    turned = WIDE.set_axis(names, axis=1)[names[::-1]]
    turned.assign(price=0.5).to_csv("more.csv", index=False)
    assert transformed("more.csv", column="vector") == {"price": [0.5] * 210}
    turned.to_parquet("turned.parquet")
    transformed("turned.parquet", "--column", "speed:age", column="vector")
    np.savetxt("bare.csv", ROWS, delimiter=",")
    transformed("bare.csv", column="vector")
    turned.rename(columns={"age": "years"}).to_parquet("other.parquet")
    command = "transform", "basis", "other.parquet", "--out", "out.npy"
    call(*command).refused("other.parquet has other columns than the result .* lack age;")
    call(*command, "--column", "*").refused("lack age and add years")


def test_numbered_columns_of_another_stem_go_by_number():
    PCA.result().named([f"dim_{n}" for n in range(6)]).save("basis")
    WIDE[WIDE.columns[::-1]].to_parquet("rows.parquet")
    transformed("rows.parquet", column="vector")


def test_files_in_no_order_need_an_output_with_ids():
    for name, part in zip("ab", (FRAME[:99], FRAME[99:]), strict=True):
        part.to_parquet(f"in/{uuid.UUID(name * 32, version=4)}.parquet", index=False)
    call("transform", "basis", "in", "--out", "out.npy").refused("named at random")
    assert transformed("in")["id"] == FRAME.id.tolist()


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
def test_missing_rows_keep_their_places(name):
    gone = np.arange(210) % 7 == 0
    frame = LISTS.assign(v=LISTS.v.mask(gone, None))
    frame.to_csv(name, index=False) if "csv" in name else frame.to_parquet(name)
    call("transform", "basis", name, "--out", "out.npy").refused("row 0 has no vector")
    for out in ("out.npy", "out.parquet"):
        said = call("transform", "basis", name, "--skip-missing", "--out", out).err
        assert "210 rows, 30 of them missing" in said
        assert "file, column 'v'" in said
    np.testing.assert_allclose(
        np.load("out.npy"), np.where(gone[:, None], np.nan, CODES), atol=1e-4
    )
    found = pd.read_parquet("out.parquet")
    assert found.id.tolist() == FRAME.id.tolist()
    assert found.v.isna().tolist() == gone.tolist()
    np.testing.assert_allclose(np.stack(found.v.dropna()), CODES[~gone], atol=1e-4)


def test_missing_rows_get_no_label():
    es.MemoryClassifier().fit(ROWS, LABELS).result().save("head")
    np.save("rows.npy", np.r_[ROWS[:3], np.full((1, 6), np.nan)])
    for out in ("out.npy", "out.parquet"):
        assert call("transform", "head", "rows.npy", "--skip-missing", "--out", out).code == 0
    labels = es.load("head")["data"].predict(ROWS[:3]).tolist()
    assert np.load("out.npy").tolist() == [*labels, ""]
    assert pq.read_table("out.parquet").to_pydict() == {"prediction": [*labels, None]}


@pytest.mark.parametrize("name", [name for name in FORMS if name.startswith("plain")])
def test_every_format_gives_the_same_fit_and_codes(tmp_path, name):
    FORMS[name](tmp_path / "in" / name)
    assert call("fit", "in", "--rank", 3, "--out", "own").code == 0
    assert call("transform", "own", "in", "--out", "out.npy").code == 0
    _, values, axes = np.linalg.svd(centred := ROWS - ROWS.mean(0, float), full_matrices=False)
    np.testing.assert_allclose(
        es.load("own")["data"].explained_variance, values[:3] ** 2 / 209, 1e-5
    )
    np.testing.assert_allclose(abs(np.load("out.npy")), abs(centred @ axes[:3].T), atol=1e-3)


@pytest.mark.parametrize("out", ["out.npy", "out.parquet"])
def test_an_output_is_known_for_one(tmp_path, out):
    np.save("rows.npy", ROWS)
    call("transform", "basis", "rows.npy", "--out", out)
    marks = [open_rows(Source(tmp_path / n), Selection()).derived for n in ("rows.npy", out)]
    assert marks == [False, True]


@pytest.mark.parametrize("out", ["out.npy", "out.parquet"])
def test_a_full_disk_or_a_changed_input_leaves_the_old_output(tmp_path, monkeypatch, out):
    FRAME.to_parquet("rows.parquet")
    (tmp_path / out).write_text("earlier")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: (10**9, 10**9, 2000))
        call("transform", "basis", "rows.parquet", "--out", out).refused("needs 2,520 bytes")
    transform = es.Subspace.transform

    def meddle(*arguments, **options):
        FRAME.assign(label="other").to_parquet("new.parquet")
        (tmp_path / "new.parquet").replace("rows.parquet")
        return transform(*arguments, **options)

    monkeypatch.setattr(es.Subspace, "transform", meddle)
    call("transform", "basis", "rows.parquet", "--out", out).refused("rows.parquet changed")
    assert (tmp_path / out).read_text() == "earlier"


def test_a_stored_result_keeps_its_names():
    """It holds price = age + 2 height and qty = 3 mass − pulse, in format 4."""
    stored = Path(__file__).parent / "fixtures" / "format-7" / "result.safetensors"
    assert es.load(stored).targets == ("price", "qty")
    pd.DataFrame({"pulse": [1.0], "mass": 10.0, "height": 100.0, "age": 5.0}).to_parquet(
        "t.parquet"
    )
    assert call("transform", stored, "t.parquet", "--out", "out.npy").code == 0
    np.testing.assert_allclose(np.load("out.npy"), [[205, 29]], 1e-4)


@pytest.mark.parametrize("suffix", ["parquet", "npz"])
def test_a_result_knows_its_vectors_name(suffix):
    def save(stem, **arrays):
        if suffix == "npz":
            np.savez(stem, **arrays)
        else:
            pd.DataFrame({k: list(v) for k, v in arrays.items()}).to_parquet(f"{stem}.parquet")
        return f"{stem}.{suffix}"

    both, other = save("a", body=ROWS[::-1] + 1, title=ROWS), save("b", body=2 * ROWS)
    call(
        "fit", both, "--column", "title", "--rank", 3, "--summary", "a.sum", "--out", "a"
    ).succeeded()
    call("fit", other, "--rank", 3, "--summary", "b.sum").succeeded()
    assert "warning" not in call("transform", "a", both, "--out", "out.npy").succeeded().err
    np.testing.assert_allclose(abs(np.load("out.npy")), abs(CODES), atol=1e-3)
    said = call("merge", "a.sum", "b.sum", "--out", "merged").succeeded().err
    assert "warning: b.sum is of the vectors 'body'" in said
    command = "transform", "merged", other, "--out", "out.npy"
    assert "warning: the result was fitted on 'title'" in call(*command).succeeded().err
    assert "warning" not in call(*command, "--column", "body").succeeded().err


def test_only_earlier_output_is_replaced():
    FRAME.to_parquet("rows.parquet")
    FRAME.to_parquet("pandas.parquet")
    pq.write_table(pa.table({"v": list(ROWS)}), "arrow.parquet")
    np.save("vectors.npy", ROWS), np.save("labels.npy", np.arange(210))
    for name in ("pandas.parquet", "arrow.parquet", "vectors.npy", "labels.npy"):
        before = Path(name).read_bytes()
        call("transform", "basis", "rows.parquet", "--out", name).refused(f"{name} holds data")
        assert Path(name).read_bytes() == before
    # As output was before it had a mark.
    pq.write_table(pa.table({"v": list(CODES)}), "out.parquet", use_dictionary=False)
    np.save("out.npy", CODES[:, :2])
    for _ in range(2):
        transformed("rows.parquet")
        call("transform", "basis", "rows.parquet", "--out", "out.npy").succeeded()
        np.testing.assert_allclose(np.load("out.npy"), CODES, atol=1e-4)
