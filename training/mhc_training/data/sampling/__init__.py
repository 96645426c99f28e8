"""Decides which sequence a run reads when: the order within a source, and the mixture of several."""
