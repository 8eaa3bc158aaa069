"""The rows that the benchmarks run on, built once and kept under build/data.

The real data come from Debian's dataset-fashion-mnist, fortunes and dict-gcide packages.
Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research).
"""

import gzip
import pickle
import sysconfig
from pathlib import Path

import numpy as np
import torch

CACHE = Path(__file__).parent.parent / "build" / "data"
FASHION = Path("/usr/share/datasets/fashion-mnist")
GPT2 = "openai-community/gpt2"
ROWS = 131_072


def images(folder: Path = FASHION, *, train: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Pixels in [0, 1] and labels, from the standard files of CIFAR-10 or of an MNIST-like set."""
    if (folder / "test_batch").exists():
        names = [f"data_batch_{i}" for i in range(1, 6)] if train else ["test_batch"]
        batches = [pickle.loads((folder / name).read_bytes(), encoding="bytes") for name in names]
        pixels = np.concatenate([batch[b"data"] for batch in batches])
        labels = np.concatenate([batch[b"labels"] for batch in batches])
    else:
        part = "train" if train else "t10k"
        labels = _idx(folder / f"{part}-labels-idx1-ubyte.gz", header=8)
        pixels = _idx(folder / f"{part}-images-idx3-ubyte.gz", header=16).reshape(len(labels), -1)
    return pixels.astype(np.float32) / 255, labels.astype(np.int64)


def _idx(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def relu_features(pixels: np.ndarray, width: int = 512, seed: int = 0) -> np.ndarray:
    """A frozen random backbone: one Gaussian layer and a ReLU."""
    weight = np.random.default_rng(seed).standard_normal((pixels.shape[1], width), np.float32)
    return np.maximum(pixels @ weight / np.float32(pixels.shape[1] ** 0.5), 0)


def texts() -> list[str]:
    """Four unlike kinds of text: quips, a dictionary, Python source and licences."""

    def join(paths):
        return "\n".join(path.read_text(errors="replace") for path in sorted(paths))

    dictionary = gzip.decompress(Path("/usr/share/dictd/gcide.dict.dz").read_bytes())
    return [
        join(p for p in Path("/usr/share/games/fortunes").iterdir() if not p.suffix)[:600_000],
        dictionary[2_000_000:2_600_000].decode(errors="replace"),
        join(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:600_000],
        join(Path("/usr/share/common-licenses").iterdir()),
    ]


def gpt2(width: int) -> np.ndarray:
    """Block 6's output (768) or MLP activation (3072), sorted by kind of text."""
    path = CACHE / f"gpt2-{width}.npy"
    if not path.exists():
        _record_gpt2()
    return np.load(path)


@torch.inference_mode()
def _record_gpt2() -> None:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(GPT2), AutoModel.from_pretrained(GPT2)
    model.h = model.h[:7]
    seen = {768: [], 3072: []}
    for module in (model.h[6], model.h[6].mlp.act):
        module.register_forward_hook(lambda _, __, out: seen[out.shape[-1]].append(out))
    tokens = torch.cat([torch.tensor(tokenizer(text).input_ids[: ROWS // 4]) for text in texts()])
    for batch in tokens.view(-1, 8, 256):
        model(batch, use_cache=False)
    CACHE.mkdir(parents=True, exist_ok=True)
    for width, parts in seen.items():
        np.save(CACHE / f"gpt2-{width}.npy", torch.cat(parts).view(-1, width).numpy())


def power_law(rows: int, width: int, seed: int = 0) -> np.ndarray:
    """Variances that fall as 1/i, with four outlier directions, in a rotated and shifted frame."""
    generator = torch.Generator().manual_seed(seed)
    spread = torch.arange(1, width + 1.0) ** -0.5
    spread[:4] *= 30
    signs = torch.randn(width, generator=generator).sign()
    out = torch.empty(rows, width)
    for block in out.split(4096):
        wave = torch.fft.fft(torch.randn(block.shape, generator=generator) * spread, norm="ortho")
        block.copy_((wave.real - wave.imag) * signs + 0.1)  # the Hartley transform is a rotation
    return out.numpy()


def topics(count: int = 24, rows: int = 2500, width: int = 1024) -> np.ndarray:
    """One topic after another. Each has 128 directions of its own, and all share 32 weaker ones."""
    chance = np.random.default_rng(0)
    own = chance.standard_normal((count, 128, width)) * np.arange(1, 129)[:, None] ** -0.25
    common = np.linalg.qr(chance.standard_normal((width, 32))).Q.T
    out = (chance.standard_normal((count, rows, 128)) @ own).reshape(-1, width) / width**0.5
    out += chance.standard_normal((len(out), 32)) @ common / 4
    return (out + chance.standard_normal(out.shape) / 50).astype(np.float32)


def covariance(rows: np.ndarray) -> np.ndarray:
    """The two-pass float64 covariance that every error is measured against."""
    mean = rows.mean(0, dtype=np.float64)
    total = np.zeros((rows.shape[1],) * 2)
    for start in range(0, len(rows), 8192):
        block = rows[start : start + 8192] - mean
        total += block.T @ block
    return total / (len(rows) - 1)


def excess_residual(components, covariance: np.ndarray, spectrum: np.ndarray) -> float:
    """Variance left out, over what exact PCA leaves out, minus one. `spectrum` ascends."""
    basis = np.linalg.qr(np.asarray(components, np.float64).T).Q
    left_out = np.trace(covariance) - (basis * (covariance @ basis)).sum()
    return float(left_out / spectrum[: -basis.shape[1]].sum() - 1)
