"""Triton kernels. Import them only for CUDA tensors: Triton comes with CUDA builds alone."""
