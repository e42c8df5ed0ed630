"""From the user's data to batches that depend on the seed and the position alone."""
