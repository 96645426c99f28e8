"""Estimates a run's memory, time and disk."""
