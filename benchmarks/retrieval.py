"""How much of a nearest-neighbour search survives each way of shortening sentence embeddings.

The texts are quips from Debian's fortunes package and definitions from dict-gcide. Some are held
out as queries. Recall is the share of a query's ten nearest texts, by the cosine of the whole
vectors, that a faiss index over the codes also puts in its first ten.
"""

import argparse
import gzip
import re
from pathlib import Path

import faiss
import numpy as np

import eigenstream as es
from benchmarks.data import CACHE

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NEIGHBOURS = 10
# Whether to centre, whiten and normalise, and the metric.
RECIPES = {
    "no centring, inner product": (False, False, False, faiss.METRIC_INNER_PRODUCT),
    "no centring, normalised": (False, False, True, faiss.METRIC_INNER_PRODUCT),
    "no centring, Euclidean": (False, False, False, faiss.METRIC_L2),
    "centred, normalised": (True, False, True, faiss.METRIC_INNER_PRODUCT),
    "centred, Euclidean": (True, False, False, faiss.METRIC_L2),
    "centred, inner product": (True, False, False, faiss.METRIC_INNER_PRODUCT),
    "whitened, normalised": (True, True, True, faiss.METRIC_INNER_PRODUCT),
    "whitened, Euclidean": (True, True, False, faiss.METRIC_L2),
}


def short_texts(count: int) -> list[str]:
    """Distinct texts of 40 to 160 characters, half from each source, in a random order."""
    files = sorted(p for p in Path("/usr/share/games/fortunes").iterdir() if not p.suffix)
    quips = [quip for path in files for quip in path.read_text(errors="replace").split("\n%\n")]
    dictionary = gzip.decompress(Path("/usr/share/dictd/gcide.dict.dz").read_bytes())
    senses = re.findall(r"^ +\d\. ([^\[\\{]+)\[", dictionary.decode(errors="replace"), re.MULTILINE)
    chance, chosen = np.random.default_rng(0), []
    for source in (quips, senses):
        tidy = {" ".join(text.split()) for text in source}
        short = sorted(text for text in tidy if 40 <= len(text) <= 160)
        chosen += [short[i] for i in chance.choice(len(short), count // 2, replace=False)]
    return [chosen[i] for i in chance.permutation(len(chosen))]


def embeddings(count: int) -> np.ndarray:
    """Vectors of unit length and width 384."""
    if not (path := CACHE / f"minilm-{count}.npy").exists():
        from sentence_transformers import SentenceTransformer

        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, SentenceTransformer(MODEL).encode(short_texts(count), batch_size=64))
    return np.load(path)


def recall(found: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Of each query."""
    return (found[:, :, None] == nearest[:, None, :]).any(2).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="800 texts, and not 8,000")
    vectors = embeddings(800 if parser.parse_args().small else 8000)
    queries, corpus = np.split(vectors, [len(vectors) // 8])
    nearest = np.argsort(-queries.astype(np.float64) @ corpus.T)[:, :NEIGHBOURS]
    ranks, errors = (32, 64, 128, 256), []
    print(f"Recall at {NEIGHBOURS}, for {len(queries):,} queries among {len(corpus):,} texts\n")
    print("| Codes |", " | ".join(f"Rank {rank}" for rank in ranks), "|")
    print("| --- " * (1 + len(ranks)) + "|")
    for name, (center, whiten, normalize, metric) in RECIPES.items():
        means = []
        for rank in ranks:
            pca = es.PCA(rank, center=center, whiten=whiten).fit(corpus)
            index = es.faiss_index(pca, faiss.IndexFlat(rank, metric), normalize=normalize)
            index.add(corpus)
            each = recall(index.search(queries, NEIGHBOURS)[1], nearest)
            means.append(f"{each.mean():.2f}")
            errors.append(each.std() / len(each) ** 0.5)
        print(f"| {name} |", " | ".join(means), "|")
    print(f"\nThe largest standard error is {max(errors):.3f}.")


if __name__ == "__main__":
    main()
