"""The `cpu` path: Numba kernels with explicit SIMD, on torch's threads."""
