"""Gives Transformers' own models our connections, in memory or on disk, or our kernels if they have connections."""
