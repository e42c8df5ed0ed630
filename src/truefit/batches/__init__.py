"""The batch of one update, and the micro-batches that are cut from it."""
