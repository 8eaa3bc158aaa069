"""Tensor maths, with no I/O."""
