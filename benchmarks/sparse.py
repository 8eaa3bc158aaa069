"""`PCA` beside scikit-learn's on TF-IDF rows of Debian's dict-gcide, in alphabetical order."""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np
from sklearn import decomposition
from sklearn.feature_extraction.text import TfidfVectorizer

import eigenstream as es

RANK, BATCHES, CHARACTERS = 50, 4, 400


def tfidf(count: int):
    text = gzip.decompress(Path("/usr/share/dictd/gcide.dict.dz").read_bytes())
    rows = (text[i * CHARACTERS : (i + 1) * CHARACTERS] for i in range(count))
    return TfidfVectorizer(dtype=np.float32, decode_error="replace").fit_transform(rows)


def peak() -> float:
    """The most memory that this process has held since the mark was cleared, in MB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def streamed(rows) -> es.PCA:
    pca, size = es.PCA(RANK), rows.shape[0] // BATCHES
    for start in range(0, rows.shape[0], size):
        pca.partial_fit(rows[start : start + size])
    return pca


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="4,000 rows, and not 40,000")
    rows = tfidf(4_000 if parser.parse_args().small else 40_000)
    exact = decomposition.PCA(RANK).fit(wide := rows.astype(np.float64))
    total = exact.explained_variance_[0] / exact.explained_variance_ratio_[0]
    print(f"{rows.shape[0]:,}×{rows.shape[1]:,}, with {rows.nnz:,} values, at rank {RANK}\n")
    print("| Fit | CPU time | Memory | Excess residual |\n| --- | --- | --- | --- |")
    fits = {
        "scikit-learn": decomposition.PCA(RANK).fit,
        "`fit`": es.PCA(RANK).fit,
        f"`partial_fit`, in {BATCHES} batches": streamed,
    }
    for name, fit in fits.items():
        Path("/proc/self/clear_refs").write_text("5")
        before, began = peak(), time.process_time()
        components = fit(rows).components_
        seconds, memory = time.process_time() - began, peak() - before
        kept = (wide @ np.linalg.qr(components.T.astype(np.float64)).Q).var(0, ddof=1).sum()
        excess = (total - kept) / (total - exact.explained_variance_.sum()) - 1
        print(f"| {name} | {seconds:.1f} s | {memory:.0f} MB | {excess:.0e} |")


if __name__ == "__main__":
    main()
