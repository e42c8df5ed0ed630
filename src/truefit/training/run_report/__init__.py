"""One HTML page about a run, from the files in its folder. It imports no torch, and needs no model."""
