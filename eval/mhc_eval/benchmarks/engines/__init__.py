"""What runs a model for lm-eval: Transformers, or vLLM under the same protocol."""
