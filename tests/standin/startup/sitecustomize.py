"""Python runs this file as it starts, if this folder is on PYTHONPATH.

The stand-in goes in as torch and Triton are imported, so a process that needs neither stays quick.
"""

import ctypes
import os
import sys
from contextlib import contextmanager
from importlib.util import find_spec

from tests.standin import GUARD


class Around:
    """An import hook that runs one module's first import inside a context manager."""

    def __init__(self, name, context):
        self._name, self._context, self._searching = name, context, False

    def find_spec(self, name, path=None, target=None):
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec:
            spec.loader.exec_module = self._context()(spec.loader.exec_module)
        return spec


@contextmanager
def importing_torch():
    guard = ctypes.CDLL(os.environ[GUARD])
    guard.install_hooks()
    yield
    guard.install_guard()
    from tests.standin import install

    install.into_torch()


@contextmanager
def importing_triton():
    yield
    from tests.standin import launches

    launches.into_triton()


sys.meta_path[:0] = Around("torch", importing_torch), Around("triton", importing_triton)
