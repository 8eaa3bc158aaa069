"""A fit from object storage against a plain download, with 20 ms added to each request.

    python -m benchmarks.storage [--small] [--only NAME]

It needs requirements-dev.txt and 1 GB in TMPDIR, and starts its own server, benchmarks/bucket.py.

The download is s3fs's `get` at its defaults, which fetches many files, or many parts of one, at a
time. The fit has its default settings, and is timed whole, with its arithmetic. The goal is twice
the download for each pass that it makes. Both run in this process, so neither pays for imports.
No fit begins with any bytes already fetched. `--small` only shows that this runs, since so few
rows stay in memory between passes.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import s3fs

import eigenstream as es
from benchmarks.timing import duration, hardware, keep, table
from eigenstream.store import read_ahead
from eigenstream.store.dataset import Dataset
from tests.buckets import pointed_at
from tests.processes import call

DELAY, WIDTH, RANK = 0.02, 768, 32
FILE_ROWS = 160  # in each of many files, which makes half a megabyte
CASES = ("one-npy", "many-npy", "one-parquet", "many-parquet")


def write(folder: Path, rows: np.ndarray) -> None:
    many, _, suffix = folder.name.partition("-")
    folder.mkdir()
    for number, part in enumerate(np.split(rows, len(rows) // FILE_ROWS if many == "many" else 1)):
        if suffix == "npy":
            np.save(folder / f"{number}.npy", part)
        else:
            vectors = pa.table({"e": pa.FixedSizeListArray.from_arrays(part.reshape(-1), WIDTH)})
            pq.write_table(vectors, folder / f"{number}.parquet", 16_384, use_dictionary=False)


@contextmanager
def serving(folder: Path) -> Iterator[Callable[[], dict[str, float]]]:
    """Gives a call for the server's requests, bytes and CPU time so far."""
    command = [sys.executable, "-m", "benchmarks.bucket", folder, str(DELAY)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
        with pointed_at(endpoint):
            yield lambda: json.load(build_opener(ProxyHandler({})).open(f"{endpoint}/counts"))


def timed(run: Callable[[], object], counts: Callable[[], dict[str, float]]) -> dict[str, float]:
    read_ahead._cache.start()
    with mock.patch.object(Dataset, "pieces", autospec=True, side_effect=Dataset.pieces) as passes:
        before, began, cpu = counts(), time.perf_counter(), time.process_time()
        run()
        own = {"seconds": time.perf_counter() - began, "own": time.process_time() - cpu}
    served = {key: count - before[key] for key, count in counts().items()}
    return own | served | {"passes": passes.call_count}


def measure(case: str, rows: np.ndarray, rounds: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        (served := Path(name, "served")).mkdir()
        write(served / case, rows)
        url, copy, out = f"s3://bucket/{case}", Path(name, "copy"), Path(name, "out")

        def fit(source: object) -> None:
            call("fit", source, "--rank", RANK, "--out", out).succeeded()

        contenders = {
            "download": lambda: plain.get(url, str(copy), recursive=True),
            "url": lambda: fit(url),
            "disk": lambda: fit(served / case),
        }
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
        with serving(served) as counts:
            plain = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
            for _ in range(rounds):
                for contender, run in contenders.items():
                    runs[contender].append(timed(run, counts))
                    shutil.rmtree(copy, ignore_errors=True)
                    if out.exists():
                        assert es.load(out)["data"].count == len(rows)
                        out.unlink()
    return {
        contender: {key: statistics.median(run[key] for run in own) for key in own[0]}
        for contender, own in runs.items()
    }


def against_download(found: dict[str, dict[str, float]]) -> list[str]:
    """For each pass: the whole fit, which is the goal's measure, and what the URL adds to it."""
    whole, allowed = found["url"]["seconds"], found["url"]["passes"] * found["download"]["seconds"]
    return [f"{seconds / allowed:.2f}×" for seconds in (whole, whole - found["disk"]["seconds"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", choices=CASES)
    flags = parser.parse_args()
    count, rounds = FILE_ROWS * (20 if flags.small else 500), 1 if flags.small else 3
    rows = np.random.default_rng(0).standard_normal((count, WIDTH), np.float32)
    rows /= np.arange(1, WIDTH + 1, dtype=np.float32) ** 0.5
    results = {case: measure(case, rows, rounds) for case in CASES if flags.only in (None, case)}
    lines = [
        [
            case,
            *(duration(found[name]["seconds"]) for name in ("download", "url", "disk")),
            f"{found['url']['passes']:.0f}",
            *against_download(found),
            *(
                f"{found[name]['requests']:,.0f}, {found[name]['bytes'] / 1e6:,.0f} MB, "
                f"{duration(found[name]['cpu'])}"
                for name in ("download", "url")
            ),
        ]
        for case, found in results.items()
    ]
    headings = [
        "Files",
        "Download",
        "Fit from the URL",
        "Fit from disk",
        "Passes",
        "A pass ÷ the download",
        "The same, beyond the fit from disk",
    ]
    headings += [f"Requests, bytes and server's CPU: {name}" for name in ("download", "fit")]
    table(f"{count:,} × {WIDTH} float32 at rank {RANK}. {hardware()}", headings, lines)
    keep("storage", results)


if __name__ == "__main__":
    main()
