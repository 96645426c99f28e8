"""Spreads a model over processes."""
