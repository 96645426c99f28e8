"""`mhc eval`: tasks and held-out text, through lm-eval."""
