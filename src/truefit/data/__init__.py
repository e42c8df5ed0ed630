"""From the user's data to batches that depend on the seed and the position alone."""

from truefit.data.mixup import Mixup

__all__ = ["Mixup"]
