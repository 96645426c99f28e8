"""`use_fused_kernels`: runs the residual designs of Transformers' own models on our kernels."""
