"""Attention residuals (arXiv 2603.15031), with the next norm fused in. Read `reference.py` first."""
