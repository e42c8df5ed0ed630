"""Tensors whose values wait on disk, or in the host's memory, until an operator needs them."""
