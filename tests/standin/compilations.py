"""Counts the launches for which Triton would compile a kernel, by Triton's own rules."""

from functools import cache

from triton.backends.compiler import BaseBackend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tests.standin import counts

_compiled = set()


def note(kernel, device, args, kwargs):
    """Takes an interpreted kernel, and its arguments on the host."""
    _, specialisation, options = _binder(kernel)(*args, **kwargs)
    key = kernel, device, repr(specialisation), repr(options)
    if key not in _compiled:
        _compiled.add(key)
        counts.note(f"compile:{kernel.fn.__name__}")


@cache
def _binder(kernel):
    compiled = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(compiled.signature, compiled.params, BaseBackend)
