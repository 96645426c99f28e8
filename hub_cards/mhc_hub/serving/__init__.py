"""Text from a model, for `mhc generate` and `mhc serve`."""
