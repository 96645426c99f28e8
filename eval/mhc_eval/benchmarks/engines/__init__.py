"""The engines that run a model for lm-eval: Transformers, and vLLM under the same protocol."""
