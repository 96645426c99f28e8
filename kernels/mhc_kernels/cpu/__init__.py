"""The `cpu` backend: Numba kernels with explicit SIMD, on torch's threads."""
