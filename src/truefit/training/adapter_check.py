"""Noticing a LoRA adapter that the model passes by."""

from truefit.adapters.inventory import without_gradient
from truefit.core.errors import warn
from truefit.training.run import Callback, Run


class UnusedAdapterCheck(Callback):
    """Code that reads a layer's weight by a route that `add` could not see would train without its adapter."""

    every_rank = True

    def on_update(self, run: Run) -> None:
        if run.steps == 1 and (paths := without_gradient(run.model)):
            warn(
                f"LoRA on {', '.join(paths[:3])}{' and others' * (len(paths) > 3)} got no gradient in the first "
                "update. Either this batch does not use the layer, or the model reads its weight without calling it: "
                "then call the layer, or leave it out of targets."
            )
