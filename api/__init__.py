"""Top-k subspaces and linear heads from streaming activations, with no barrier.

Names are imported when first used, so that the command line starts without torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eigenstream.callback import SubspaceCallback as SubspaceCallback
    from eigenstream.core.errors import EigenstreamError as EigenstreamError
    from eigenstream.core.heads.result import Head as Head
    from eigenstream.core.subspace.result import Subspace as Subspace
    from eigenstream.correction import MemoryCorrection as MemoryCorrection
    from eigenstream.estimators import MemoryClassifier as MemoryClassifier
    from eigenstream.estimators import MemoryRegressor as MemoryRegressor
    from eigenstream.lora import export_lora as export_lora
    from eigenstream.merging import merge as merge
    from eigenstream.patch import apply as apply
    from eigenstream.pca import PCA as PCA
    from eigenstream.probes import Probes as Probes
    from eigenstream.probes import probe as probe
    from eigenstream.projection import Code as Code
    from eigenstream.projection import Projection as Projection
    from eigenstream.ranks import choose_ranks as choose_ranks
    from eigenstream.store.faiss_export import faiss_index as faiss_index
    from eigenstream.store.faiss_export import faiss_transform as faiss_transform
    from eigenstream.store.results import Result as Result
    from eigenstream.store.results import load as load
    from eigenstream.tap import Tap as Tap
    from eigenstream.tap import attach as attach
    from eigenstream.worker.capture.layers import Layer as Layer

_HOMES = {
    "PCA": "pca",
    "Code": "projection",
    "EigenstreamError": "core.errors",
    "Head": "core.heads.result",
    "Layer": "worker.capture.layers",
    "MemoryClassifier": "estimators",
    "MemoryCorrection": "correction",
    "MemoryRegressor": "estimators",
    "Probes": "probes",
    "Projection": "projection",
    "Result": "store.results",
    "Subspace": "core.subspace.result",
    "SubspaceCallback": "callback",
    "Tap": "tap",
    "apply": "patch",
    "attach": "tap",
    "choose_ranks": "ranks",
    "export_lora": "lora",
    "faiss_index": "store.faiss_export",
    "faiss_transform": "store.faiss_export",
    "load": "store.results",
    "merge": "merging",
    "probe": "probes",
}
# `import *` and `help` fetch every name listed, and the callback's base class is optional.
__all__ = [name for name in _HOMES if name != "SubspaceCallback" or find_spec("transformers")]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
