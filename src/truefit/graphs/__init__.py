"""Batches of graphs that all have one shape, so that a compiled model is compiled once."""

from truefit.graphs.collater import FixedSizeCollater
from truefit.graphs.options import FixedSizeOptions
from truefit.graphs.sampler import StreamPackingSampler

__all__ = ["FixedSizeCollater", "FixedSizeOptions", "StreamPackingSampler"]
