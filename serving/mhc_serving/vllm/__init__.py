"""Our models in vLLM, which finds `plugin.py` through an entry point. No other file of ours imports these."""
