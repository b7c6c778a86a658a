"""The items of a batch, between being drawn and being decoded."""

import numpy as np


class Draws:
    def __init__(self, size: int) -> None:
        self.ids = np.empty(size, np.int64)
        self.probabilities = np.empty(size)
        self.offsets = np.empty(size, np.int64)
        """Each item's place in its block. So `ids - offsets` names the blocks."""
        self.slots = np.empty(size, np.int64)
        """Counted over all shards."""
        self.blocks = np.empty(size, object)
        """The sealed block of each place that was fetched, or None if it was gone."""
