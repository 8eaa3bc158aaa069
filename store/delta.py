"""Which files a Delta table consists of now, by its log."""

import json
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from eigenstream.core.errors import EigenstreamError, InputError, first_line
from eigenstream.store.formats.base import Source
from eigenstream.store.locations import in_parallel, read_whole
from eigenstream.store.tree import Tree

LOG = "_delta_log"
# Under these a table's rows are still those of its Parquet files, or that is checked.
_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}


def delta_files(tree: Tree, table: Path) -> dict[str, Source]:
    """By their names within the table, each with its partition values and the table's schema."""
    try:
        import pyarrow as pa
        from deltalake import DeltaTable
    except ImportError as error:
        raise InputError(
            f"{table} is a Delta table: install eigenstream with its [delta] extra"
        ) from error
    with tempfile.TemporaryDirectory(prefix="eigenstream-") as folder:
        try:
            # The library reads a copy, and so needs neither credentials nor a network of its own.
            _copy_log(tree, table / LOG, Path(folder, LOG))
            opened = DeltaTable(folder)
            _refuse_features(table, opened)
            added = pa.table(opened.get_add_actions(flatten=True))
            schema = pa.schema(opened.schema().to_arrow())
            columns = opened.metadata().partition_columns
            values = {name: added[f"partition.{name}"].cast(pa.string()) for name in columns}
        except (EigenstreamError, MemoryError):
            raise
        except Exception as error:  # the library's errors have no base of their own
            cause = first_line(error).replace(folder, str(table))
            raise InputError(f"{table} has a Delta log that cannot be read: {cause}") from error
    names = [unquote(name) for name in added["path"].to_pylist()]
    if any(name.startswith("/") or ":/" in name for name in names):
        raise InputError(f"{table} lists files elsewhere, as a shallow clone does; copy it in full")
    return {
        name: Source(table / name, {key: each[row].as_py() for key, each in values.items()}, schema)
        for row, name in enumerate(names)
    }


def _copy_log(tree: Tree, log: Path, copy: Path) -> None:
    """From its last checkpoint on."""
    files, first = [entry.path for entry in tree.search(log)], 0
    if "_last_checkpoint" in tree.entries(log):
        first = json.loads(read_whole(log / "_last_checkpoint"))["version"]

    def fetch(path: Path) -> None:
        if not path.name[:20].isdecimal() or int(path.name[:20]) >= first:
            own = copy.joinpath(*path.parts[len(log.parts) :])
            if own.resolve().is_relative_to(copy.resolve()):  # an object's name may hold ".."
                own.parent.mkdir(parents=True, exist_ok=True)
                own.write_bytes(read_whole(path))

    in_parallel(fetch, files, [log])


def _refuse_features(table: Path, opened: Any) -> None:
    features = set(opened.protocol().reader_features or ())
    remedy = "write its rows out as plain Parquet"
    if unknown := features - _FEATURES:
        raise InputError(f"{table} is a Delta table with the feature {min(unknown)}; {remedy}")
    if opened.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise InputError(f"{table} is a Delta table with column mapping; {remedy}")
    if "deletionVectors" in features and _has_deletions(opened):
        raise InputError(
            f"{table} is a Delta table whose files still hold deleted rows (deletion vectors); "
            f"run REORG TABLE with APPLY (PURGE), or {remedy}"
        )


def _has_deletions(opened: Any) -> bool:
    try:
        return any(batch.num_rows for batch in opened.deletion_vectors())
    except Exception:  # it has looked for a vector's own file, which is not in the copy
        return True
