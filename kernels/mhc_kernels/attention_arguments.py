"""What the two launches of attention residuals take and give.

There are L sources of width C, and Q queries. The sources are those in the stack, then the blocks, and last the running
sum. An input that does not apply is None or an empty list, and an output that does not apply is empty.
"""

from typing import NamedTuple


class AttentionSettings(NamedTuple):
    """The constants of one attention residual."""

    eps: float = 1e-6  # Added to each source's mean square.
    norm_eps: float = 1e-6  # Added to the mean square of each query's mixture, if that is normalised.
    scale: float = 1.0  # The factor on the scores.
    normalises_values: bool = False  # Whether the normalised sources are mixed, and not the sources themselves.
