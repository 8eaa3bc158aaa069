"""The public calls on a GPU, each beside its peers and any target."""

import argparse
import platform
import sys
from importlib import metadata

import torch

from benchmarks.gpu.calls import calls
from benchmarks.gpu.common import (
    CUDA,
    SMALL,
    Sizes,
)
from benchmarks.gpu.fits import fit
from benchmarks.gpu.hooks import attach
from benchmarks.gpu.updates import update
from benchmarks.timing import table
from eigenstream.core.devices import has_kernels


def hardware():
    card = torch.cuda.get_device_properties(CUDA)
    packages = ["torch", "transformers", "numpy"]
    kernels = f"Triton {metadata.version('triton')}" if has_kernels(CUDA) else "no Triton kernels"
    return (
        f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB; "
        f"CUDA {torch.version.cuda}, {kernels}, "
        f"{', '.join(f'{name} {metadata.version(name)}' for name in packages)}, "
        f"Python {platform.python_version()}; {torch.get_num_threads()} host threads"
    )


def main():
    parts = {part.__name__: part for part in (attach, update, fit, calls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to show that it runs")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here.")
    print(hardware())
    lines = []
    for name in options.only:
        torch.manual_seed(0)
        for figure in parts[name](SMALL if options.small else Sizes()) or ():
            verdict = "not judged" if options.small else "met" if figure.met else "missed"
            lines.append((figure.name, figure.found, figure.target, verdict))
        torch.cuda.empty_cache()
    table("Targets", ["", "measured", "target on an H100", ""], lines)


if __name__ == "__main__":
    main()
