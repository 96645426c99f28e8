"""The layer, the one function that runs a list of layers, and what may be fused between them."""
