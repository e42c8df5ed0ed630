"""The plain PyTorch Reference, and the comparison of the Engine with it."""
