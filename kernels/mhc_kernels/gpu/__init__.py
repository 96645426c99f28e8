"""The `triton` path."""
