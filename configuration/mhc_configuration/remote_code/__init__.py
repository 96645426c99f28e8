"""The code saved with a checkpoint, so that `trust_remote_code=True` loads it with only torch and Transformers."""
