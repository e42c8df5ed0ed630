"""Watching a pass at the level of torch functions, which gives the loss as a formula over sums of rows."""
