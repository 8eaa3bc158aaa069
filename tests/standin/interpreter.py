"""A repair to Triton's interpreter. It needs nothing else of the stand-in."""

import triton
from triton.runtime import interpreter


def allow_runtime_bounds():
    """Let a kernel loop over `range(argument)` under Triton 3.6 with NumPy 2.4 or later.

    That Triton calls `int` on an array of one element, which that NumPy refuses.
    """
    if not triton.__version__.startswith("3.6."):
        return
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
