"""One file in, its documents out."""
