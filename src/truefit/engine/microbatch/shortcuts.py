"""What makes the checks of a library's model cheap: two of its like blocks, and a few tokens of each row."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

from truefit.batches.batch import Batch
from truefit.batches.short_rows import shortened
from truefit.engine.objective import Objective
from truefit.engine.repeated_blocks import RepeatedBlocks, is_stock
from truefit.engine.tracing.sites import CallLog, Site


@dataclass
class Shortcuts:
    """They hold while no line of the user's calls torch, the real passes run none that the checks have not, and
    nothing fails. The user's code may go by a row's length or a block's number, or compare what two blocks give.

    Attributes:
        is_taken: whether a check has taken any.
        sites: the lines that the checks have run.
    """

    is_open: bool
    blocks: RepeatedBlocks | None = None
    shortens: bool = False
    is_taken: bool = False
    sites: set[Site] = field(default_factory=set)

    def look_at(self, model: nn.Module, *, anew: bool) -> None:
        """While no block is wrapped."""
        if self.is_open and (anew or self.blocks is None):
            self.blocks, self.shortens = RepeatedBlocks(model, 2, is_stock), is_stock(model)

    @contextmanager
    def for_a_check(
        self, objective: Objective, batch: Batch, *, all_tokens: bool = False, all_blocks: bool = False
    ) -> Iterator[Batch]:
        """The batch that a check is to take its rows from."""
        shortens = self.shortens and not all_tokens and torch.is_grad_enabled()  # validation compares no calls
        short = shortened(batch) if shortens else batch
        self.is_taken |= short is not batch or bool(self.blocks)
        log = objective.calls = CallLog()
        with self.blocks.skipped() if self.blocks and not all_blocks else nullcontext():
            yield short
        self.sites |= log.sites

    def unchecked(self, sites: set[Site]) -> Site | None:
        """One that has run for real and in no check, of trusted code too."""
        return next(iter(sites - self.sites), None) if self.is_taken else None
