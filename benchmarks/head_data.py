"""The labelled sets that heads are judged on, each with fixed splits into training and test rows.

Tables are scikit-learn's, unscaled. Text is Debian's fortunes through all-MiniLM-L6-v2, images are
Fashion-MNIST through ResNet-50, and tokens are GPT-2's activations. Embeddings are made once, and
kept under build/data. Repeats are added to the training rows alone, so no test row is ever seen.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from pathlib import Path

import numpy as np
import torch
from sklearn import datasets
from sklearn.model_selection import train_test_split

from benchmarks import data

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
FORTUNES = Path("/usr/share/games/fortunes")
Pair = tuple[np.ndarray, np.ndarray]  # features, and targets


@dataclass(frozen=True)
class Split:
    rows: np.ndarray
    targets: np.ndarray
    test_rows: np.ndarray
    test_targets: np.ndarray


@dataclass(frozen=True)
class DataSet:
    """Floats are regression targets, integers are labels, and a matrix of those is multi-label."""

    source: Callable[[], Pair]
    train: int  # rows, before any are altered. The rest are for the test, up to `test`.
    repeats: int = 1  # splits to average over
    alter: Callable[[np.ndarray, np.ndarray, np.random.Generator], Pair] | None = None
    logistic: bool = True  # whether LogisticRegressionCV is quick enough to be run on its labels
    test: int = 6000

    def splits(self) -> list[Split]:
        rows, targets = self.source()
        return [self._split(rows, targets, seed) for seed in range(self.repeats)]

    def _split(self, rows: np.ndarray, targets: np.ndarray, seed: int) -> Split:
        train, test = train_test_split(
            np.arange(len(rows)),
            train_size=self.train,
            test_size=min(self.test, len(rows) - self.train),
            stratify=targets if targets.ndim == 1 and targets.dtype.kind == "i" else None,
            random_state=seed,
        )
        split = Split(rows[train], targets[train], rows[test], targets[test])
        if not self.alter:
            return split
        chance = np.random.default_rng(seed)
        rows, targets = self.alter(split.rows, split.targets, chance)
        order = chance.permutation(len(rows))
        return replace(split, rows=rows[order], targets=targets[order])


def _stored(make: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
    @wraps(make)
    def load() -> np.ndarray:
        path = data.CACHE / f"{make.__name__.strip('_')}.npy"
        if not path.exists():
            data.CACHE.mkdir(parents=True, exist_ok=True)
            np.save(partial_path := path.with_suffix(".partial.npy"), make())
            partial_path.rename(path)
        return np.load(path)

    return cache(load)


@cache
def _fortunes() -> tuple[list[str], np.ndarray]:
    """Up to 500 distinct sayings from each file that has 140, and the name of each one's file."""
    found: dict[str, str] = {}
    for path in sorted(path for path in FORTUNES.iterdir() if not path.suffix):
        sayings = [" ".join(s.split()) for s in path.read_text(errors="replace").split("\n%\n")]
        if len(sayings := [s for s in sayings if s and s not in found]) >= 140:
            chosen = np.random.default_rng(0).permutation(len(sayings))[:500]
            found |= {sayings[index]: path.name for index in chosen}
    return list(found), np.array(list(found.values()))


@_stored
@torch.inference_mode()
def _minilm_fortunes() -> np.ndarray:
    """The mean over each saying's first 48 tokens, at unit length."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    sayings = _fortunes()[0]
    out = torch.empty(len(sayings), model.config.hidden_size)
    for batch in torch.tensor([len(saying) for saying in sayings]).argsort(stable=True).split(64):
        texts = [sayings[index] for index in batch]
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt")
        out[batch] = (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(out).numpy()


@_stored
@torch.inference_mode()
def _resnet_fashion() -> np.ndarray:
    """6,000 images at 64×64: the mean of each of the four stages, side by side."""
    from transformers import AutoModel

    model, parts = AutoModel.from_pretrained(RESNET), []
    for batch in torch.from_numpy(_pixels()[0][:6000]).view(-1, 1, 28, 28).split(50):
        grey = (torch.nn.functional.interpolate(batch, 64, mode="bilinear") - 0.45) / 0.225
        stages = model(grey.expand(-1, 3, -1, -1), output_hidden_states=True).hidden_states[1:]
        parts.append(torch.cat([stage.mean((2, 3)) for stage in stages], 1))
    return torch.cat(parts).numpy()


@_stored
def _gpt2_tokens() -> np.ndarray:
    """The token under each row of `data.gpt2`."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(data.GPT2)
    return np.concatenate([tokenizer(text).input_ids[: data.ROWS // 4] for text in data.texts()])


_pixels = cache(data.images)


def _table(name: str) -> Pair:
    options = {"scaled": False} if name == "diabetes" else {}
    return getattr(datasets, f"load_{name}")(return_X_y=True, **options)


def _dated(name: str, unit: float) -> Pair:
    """A table with a year of Unix times beside it. Real targets drift with them."""
    rows, targets = _table(name)
    year = np.random.default_rng(0).random(len(rows))
    if targets.dtype.kind == "f":
        targets = targets + 2 * targets.std() * year
    return np.column_stack([rows, np.round((1.7e9 + 3.15e7 * year) * unit)]), targets


def _cancer_worst() -> Pair:
    """The ten worst measurements of a tumour, from their means and errors."""
    rows = _table("breast_cancer")[0]
    return rows[:, :20], rows[:, 20:]


def _sayings(*files: str) -> Pair:
    names = _fortunes()[1]
    kept = np.isin(names, files or names)
    return _minilm_fortunes()[kept], np.unique(names[kept], return_inverse=True)[1]


def _rare_saying(file: str) -> Pair:
    return _minilm_fortunes(), (_fortunes()[1] == file).astype(np.int64)


def _saying_tags() -> Pair:
    sayings, names = _fortunes()
    marks = [[bool(re.search(p, s)) for s in sayings] for p in (r" -- ", r"\?", r"\d", r"\bI\b")]
    technical = np.isin(names, ["computers", "knghtbrd", "linux", "perl"])
    return _minilm_fortunes(), np.column_stack([*marks, technical]).astype(np.int64)


def _saying_lengths() -> Pair:
    return _minilm_fortunes(), np.log([len(saying) for saying in _fortunes()[0]])


def _garments(stage: int) -> Pair:
    rows = np.split(_resnet_fashion(), [256, 768, 1792], axis=1)[stage - 1]
    return rows, _pixels()[1][: len(rows)]


def _garment_tags() -> Pair:
    """Footwear, tops, long sleeves, and whether the picture is bright."""
    rows, labels = _garments(2)
    kinds = [np.isin(labels, group) for group in ([5, 7, 9], [0, 2, 4, 6], [2, 4, 6])]
    bright = _pixels()[0][: len(rows)].mean(1) > 0.3
    return rows, np.column_stack([*kinds, bright]).astype(np.int64)


def _garment_measures() -> Pair:
    """From easy to hard: the mean of the picture, of its top half, two pixels, and the label."""
    rows, labels = _garments(2)
    pixels = _pixels()[0][: len(rows)].astype(np.float64)
    means = pixels.mean(1), pixels[:, :392].mean(1)
    return rows, np.column_stack([*means, pixels[:, [406, 60]], labels])


def _lower_halves() -> Pair:
    """Eight pixels of a picture's lower half, from all of its upper half."""
    pixels = _pixels()[0]
    return pixels[:, :392], pixels[:, 406::45][:, :8].astype(np.float64)


def _activations(width: int, targets: np.ndarray, kept: np.ndarray | slice = slice(None)) -> Pair:
    return data.gpt2(768)[kept, :width].copy(), targets[kept]


def _kinds_of_text(width: int) -> Pair:
    return _activations(width, np.arange(data.ROWS) // (data.ROWS // 4))


def _next_tokens(classes: int, width: int) -> Pair:
    """Which token comes next, where it is one of the commonest. Their shares follow Zipf's law."""
    following = np.roll(_gpt2_tokens(), -1)
    common = np.argsort(-np.bincount(following), kind="stable")[:classes]
    return _activations(width, following, np.isin(following, common))


def _level_next_tokens(classes: int, width: int) -> Pair:
    """The same, with 60 rows of each class."""
    rows, labels = _next_tokens(classes, width)
    draw = np.random.default_rng(0).permutation
    kept = np.concatenate([draw(np.flatnonzero(labels == one))[:60] for one in np.unique(labels)])
    return rows[kept], labels[kept]


def _token_rarity(width: int) -> Pair:
    tokens = _gpt2_tokens()
    return _activations(width, -np.log(np.bincount(tokens)[tokens] / len(tokens)))


def _repeated(share: float, most: int, jitter: float = 0.0) -> Callable[..., Pair]:
    """A share of the rows come again, up to `most` times, with noise of `jitter` spreads."""

    def alter(rows: np.ndarray, targets: np.ndarray, chance: np.random.Generator) -> Pair:
        chosen = chance.permutation(len(rows))[: round(share * len(rows))]
        again = chosen.repeat(chance.integers(1, most + 1, len(chosen)))
        noise = jitter * rows.std(0) * chance.standard_normal(rows[again].shape)
        copies = rows[again] + noise.astype(rows.dtype)
        return np.concatenate([rows, copies]), np.concatenate([targets, targets[again]])

    return alter


def _skewed(rows: np.ndarray, targets: np.ndarray, chance: np.random.Generator) -> Pair:
    """Each class keeps 70% as many rows as the one before, though the test rows stay level."""
    kept = chance.random(len(rows)) < 0.7**targets
    return rows[kept], targets[kept]


_TOPICS = partial(_sayings, "computers", "law", "politics", "science", "startrek")
_TWO_TOPICS = partial(_sayings, "linux", "men-women")

SETS = {
    "iris": DataSet(partial(_table, "iris"), 100, 10),
    "iris-21": DataSet(partial(_table, "iris"), 21, 10),
    "wine": DataSet(partial(_table, "wine"), 120, 10),
    "cancer": DataSet(partial(_table, "breast_cancer"), 380, 5),
    "cancer-40": DataSet(partial(_table, "breast_cancer"), 40, 10),
    "cancer-dated": DataSet(partial(_dated, "breast_cancer", 1), 380, 5),
    "digits": DataSet(partial(_table, "digits"), 800, 2),
    "diabetes": DataSet(partial(_table, "diabetes"), 300, 10),
    "diabetes-20": DataSet(partial(_table, "diabetes"), 20, 40),
    "diabetes-dated": DataSet(partial(_dated, "diabetes", 1000), 300, 10),
    "linnerud": DataSet(partial(_table, "linnerud"), 15, 100),
    "cancer-worst": DataSet(_cancer_worst, 300, 10),
    "text-20": DataSet(_TWO_TOPICS, 20, 8),
    "text-topics": DataSet(_TOPICS, 400, 2),
    "text-few-repeats": DataSet(_TOPICS, 200, 2, _repeated(0.02, 1)),
    "text-near-repeats": DataSet(_TOPICS, 200, 2, _repeated(0.5, 3, 0.05)),
    "text-rare": DataSet(partial(_rare_saying, "startrek"), 2500),
    "text-files": DataSet(_sayings, 6000, logistic=False),
    "text-files-600": DataSet(_sayings, 600),
    "text-tags": DataSet(_saying_tags, 800),
    "text-length": DataSet(_saying_lengths, 400, 3),
    "text-length-twice": DataSet(_saying_lengths, 250, 3, _repeated(1, 1)),
    "image-100": DataSet(partial(_garments, 3), 100, 2),
    "image-early": DataSet(partial(_garments, 1), 600),
    "image-last": DataSet(partial(_garments, 4), 2000, logistic=False),
    "image-skewed": DataSet(partial(_garments, 2), 1500, alter=_skewed),
    "image-repeats": DataSet(partial(_garments, 3), 600, 2, _repeated(0.3, 5), logistic=False),
    "image-tags": DataSet(_garment_tags, 2000, logistic=False),
    "image-measures": DataSet(_garment_measures, 1000, 2),
    "image-measures-near": DataSet(_garment_measures, 300, 3, _repeated(1, 2, 0.01)),
    "pixels": DataSet(_pixels, 10_000, logistic=False),
    "pixels-halves": DataSet(_lower_halves, 20_000),
    "token-kinds": DataSet(partial(_kinds_of_text, 64), 100_000, test=20_000),
    "token-next-40": DataSet(partial(_next_tokens, 40, 64), 2500, logistic=False),
    "token-next-100": DataSet(partial(_level_next_tokens, 100, 256), 600),
    "token-next-200": DataSet(partial(_next_tokens, 200, 768), 10_000, logistic=False),
    "token-rarity": DataSet(partial(_token_rarity, 256), 100_000, test=20_000),
}
