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
from truefit.engine.tracing.sites import CallLog, Site, Sites


@dataclass
class Shortcuts:
    """They hold only while the real passes run no line that the checks have not, and nothing fails.

    Attributes:
        may_shorten: False once a line of the user's has run, which may treat long rows in another way.
        may_skip: False once one has run inside a block, where it may go by the block's number.
        is_taken: whether a check has taken any.
        sites: the lines that the checks have run.
    """

    is_open: bool
    blocks: RepeatedBlocks | None = None
    may_shorten: bool = True
    may_skip: bool = True
    shortens: bool = False
    is_taken: bool = False
    sites: set[Site] = field(default_factory=set)
    _in_blocks: Sites = field(default_factory=Sites)
    _has_looked: bool = False

    def look_at(self, model: nn.Module, *, anew: bool) -> None:
        """While no block is wrapped."""
        if self.is_open and (anew or not self._has_looked):
            self.blocks = RepeatedBlocks(model, 2, is_stock) if self.may_skip else None
            self.shortens, self._has_looked = self.may_shorten and is_stock(model), True

    @contextmanager
    def for_a_check(
        self,
        objective: Objective,
        batch: Batch,
        *,
        all_tokens: bool = False,
        all_blocks: bool = False,
        proves: bool = False,
    ) -> Iterator[Batch]:
        """The batch that a check is to take its rows from."""
        shortens = self.shortens and not all_tokens and torch.is_grad_enabled()  # validation compares no calls
        short = shortened(batch) if shortens else batch
        self.is_taken |= short is not batch or bool(self.blocks)
        log = objective.calls = CallLog()
        around = self._in_blocks if proves else None
        with self.blocks.skipped(around=around) if self.blocks and not all_blocks else nullcontext():
            yield short
        self.sites |= log.sites

    def close_for_users_lines(self, sites: set[Site]) -> None:
        """After a proof that has run these."""
        self.sites |= sites
        if _has_users_line(sites):
            self.shortens = self.may_shorten = False
        if _has_users_line(self._in_blocks.log.sites):
            self.blocks, self.may_skip = None, False

    def unchecked(self, sites: set[Site]) -> Site | None:
        """One that has run for real and in no check, of trusted code too."""
        return next(iter(sites - self.sites), None) if self.is_taken else None


def _has_users_line(sites: set[Site]) -> bool:
    return any(site.file and not site.trusted for site in sites)
