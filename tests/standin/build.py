"""The environment that puts a process on the stand-in, and the library that it needs."""

import hashlib
import os
import subprocess
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tests.standin import GUARD

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def environment():
    """This process's variables, with those that give a subprocess and its own the stand-in."""
    paths = [HERE / "startup", *os.environ.get("PYTHONPATH", "").split(os.pathsep), ROOT]
    return os.environ | {
        GUARD: str(guard_library()),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "TRITON_INTERPRET": "1",
    }


def guard_library():
    """`guard.cpp`, compiled for the installed torch unless `build/` has it already."""
    source, torch = HERE / "guard.cpp", Path(find_spec("torch").origin).parent
    digest = hashlib.sha256(source.read_bytes() + bytes(torch)).hexdigest()[:12]
    library = ROOT / "build" / "standin" / f"guard-{version('torch')}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # Processes that race each compile their own copy, and a rename is atomic.
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            fresh = Path(folder, library.name)
            compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *compiling, source, *linking, "-o", fresh], check=True)
            fresh.replace(library)
    return library
