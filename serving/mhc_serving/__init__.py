"""Runs a model for others: `mhc generate`, `mhc serve` and `mhc export`."""
