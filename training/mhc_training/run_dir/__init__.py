"""Manages a run's files on disk."""
