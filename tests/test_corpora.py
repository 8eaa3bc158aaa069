"""Corpora in the forms that people save them."""

import bz2
import gzip
import json
import lzma
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from eigenstream.core.errors import InputError, LimitError
from eigenstream.store import text as text_files
from eigenstream.store.corpus import find_corpus
from eigenstream.store.documents import Chat, documents

TEXTS = [f'é {number} ["],\u2028\n' + "x" * (number % 7) for number in range(150)]
RECORDS = [{"id": 1, "text": text} for text in [None, " ", *TEXTS]]
LINES = "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in RECORDS).encode()
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, data=b"words"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)
    return name


def write_arrow(name, records):
    table = pa.Table.from_pylist(records)
    with pa.ipc.new_stream(write(name), table.schema) as stream:
        stream.write_table(table, 100)
    return name


def read(pattern, field="text", target=None):
    return [d.content for path in find_corpus([pattern]) for d in documents(path, field, target)]


@pytest.mark.parametrize("codec", PACKERS)
def test_compressed_files_are_read_whole_or_refused(codec):
    packed = PACKERS[codec](b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n"))
    assert read(write(f"a.jsonl.{codec}", packed + PACKERS[codec](LINES))) == 2 * TEXTS
    assert read(write(f"a.TXT.{codec.upper()}", PACKERS[codec](b"one\ntwo\n"))) == ["one\ntwo"]
    for damaged in packed[:-3], packed[: len(packed) // 2], LINES:
        with pytest.raises(InputError, match=rf"^a.json.{codec} is truncated or damaged"):
            read(write(f"a.json.{codec}", damaged))


def test_tables_hold_the_same_documents():
    pq.write_table(table := pa.Table.from_pylist(RECORDS), "a.parquet", row_group_size=40)
    pyarrow.feather.write_feather(table, "a.feather")
    for name in "a.parquet", "a.feather", write_arrow("a.arrow", RECORDS):
        assert read(name) == TEXTS
        with pytest.raises(InputError, match=f"{name}: row 0 has no text under 'body'"):
            read(name, "body")
        with pytest.raises(InputError, match=f"{name} is truncated or damaged"):
            read(write(name, Path(name).read_bytes()[:-200]))


def test_records_may_straddle_the_pieces_that_are_read(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD", 100)
    array = json.dumps(RECORDS, indent=2).encode()
    assert read(write("a.jsonl", LINES)) == read(write("a.json", array + b"\r\n")) == TEXTS
    assert read(write("a.json", LINES)) == TEXTS
    assert read(write("a.json", b" [ ] ")) == []
    for broken in array[:-1], array[:-20], array + array, b'["a" "b"]', b'["a",]':
        with pytest.raises(InputError, match=r"^a.json.* not one JSON"):
            read(write("a.json", broken))


def test_text_as_saved_on_windows_reads_the_same():
    write("a.txt", "\ufeffone  \r\ntwo\r\n\r\n \r\nthree\u2028é".encode())
    assert read("a.txt") == ["one\ntwo\n\nthree\u2028é"]
    assert read(write("a.jsonl", b'\xef\xbb\xbf{"text": "one"}\r\n\r\n"two"')) == ["one", "two"]
    for encoding in "utf-16", "utf-16-le", "latin-1":
        with pytest.raises(InputError, match=r"a.txt is not UTF-8"):
            read(write("a.txt", "one é".encode(encoding)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"body": "b"}', " has no text under 'text'; pass --field"),
        (b'{"text": 3}', " has no text under 'text', but int"),
        (b'{"text": "b', " is not one JSON value"),
        (b"[" * 100_000, " is not one JSON value"),
        (b'{"messages": [{"from": "human", "value": "b"}]}', ": each message .* needs a role"),
    ],
    ids=["field", "number", "cut", "deep", "roles"],
)
def test_a_bad_record_is_named(line, cause):
    with pytest.raises(InputError, match=f"^a.jsonl: line 3{cause}"):
        read(write("a.jsonl", b'"a"\n\n' + line))


def test_bombs_and_endless_lines_meet_a_limit():
    with pytest.raises(LimitError, match=r"a.txt.gz expands more than the limit of 200 times"):
        read(write("a.txt.gz", 1000 * gzip.compress(b"a\n" * (1 << 21))))
    with pytest.raises(LimitError, match="line 2 is longer than the limit of 16,777,216"):
        read(write("a.txt", b"a\n" + b"a" * (2**24 + 1)))
    pq.write_table(pa.table({"text": ["a" * 2**24]}), "a.parquet", compression="zstd")
    with pytest.raises(LimitError, match=r"a.parquet expands more"):
        read("a.parquet")


def test_a_table_of_chats_has_the_keys_that_were_saved():
    plain = [{"role": "user", "content": "a"}]
    calling = [{"role": "assistant", "tool_calls": [{"name": "f"}]}]
    records = [{"messages": plain, "tools": None}, {"messages": calling, "tools": [{"name": "f"}]}]
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    assert read("a.parquet") == [Chat(plain), Chat(calling, [{"name": "f"}])]
    if hasattr(pa, "json_"):  # how `datasets` saves messages of several forms
        encoded = pa.array([json.dumps(message) for message in plain + calling], pa.json_())
        messages = pa.ListArray.from_arrays([0, 1, 2], encoded)
        pq.write_table(pa.table({"messages": messages}), "a.parquet")
        assert read("a.parquet") == [Chat(plain), Chat(calling)]


def test_a_saved_dataset_is_read_without_its_side_files():
    datasets = pytest.importorskip("datasets")
    split = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=split).save_to_disk("saved", num_shards={"train": 3})
    write_arrow("saved/train/cache-0123.arrow", RECORDS)  # as `load_from_disk(…).map` leaves
    assert read("saved") == read("saved/train/*") == TEXTS
    datasets.DatasetDict(train=split, test=split).save_to_disk("both")
    with pytest.raises(InputError, match=r"^both holds the splits 'test', 'train'"):
        read("both")
    Path("saved/train/data-00001-of-00003.arrow").unlink()
    with pytest.raises(InputError, match=r"data-00001-of-00003.arrow is missing"):
        read("saved")


def test_a_folder_gives_its_corpus_and_names_what_it_leaves(caplog):
    def found():
        return [path.name for path in find_corpus(["c"])]

    for name in "README.md", "LICENSE.txt", "b.txt", ".cache/a.json":
        write(f"c/{name}")
    assert found() == ["LICENSE.txt", "README.md", "b.txt"]
    for name in "a-10.jsonl.gz", "a-9.parquet", "state.json", "dataset_infos.json":
        write(f"c/{name}")
    assert found() == ["a-9.parquet", "a-10.jsonl.gz", "b.txt", "state.json"]
    assert not caplog.text
    write("c/logo.png")
    Path("c/linked").symlink_to(Path(write("more/a.txt")).parent.resolve())
    write("c/_drafts/b.txt")
    assert found() == ["a-9.parquet", "a-10.jsonl.gz", "b.txt", "a.txt", "state.json"]
    assert "not reading 'c/logo.png'" in caplog.text
    assert "not reading 'c/_drafts/b.txt'" in caplog.text
    for name in "c/z.csv", "c/y.tar.gz", "c/x.jsonl.lz4", "c/part-00000":
        with pytest.raises(InputError, match=f"^{re.escape(write(name))} is not text, JSON"):
            found()


def test_a_glob_reads_any_suffix_but_no_bookkeeping():
    for name in "wiki_00", "a.log", "_notes.txt", "_SUCCESS", ".a.crc":
        write(f"c/{name}")
    assert [path.name for path in find_corpus(["c/*"])] == ["_notes.txt", "a.log", "wiki_00"]
