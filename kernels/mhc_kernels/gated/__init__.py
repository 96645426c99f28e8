"""Qwen's gated residual. `reference.py` has the maths, and `connect.py` is the way in."""
