"""Multi-token prediction (arXiv 2412.19437): a further layer predicts the token after the next one."""
