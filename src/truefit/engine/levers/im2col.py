"""On a CPU, convolutions run as plain matrix products, which start faster than oneDNN's kernels."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn

from truefit.core.torch_private import PlainCpuKernels
from truefit.engine.levers.bench import Bench, Option
from truefit.engine.levers.lever import Lever

_SMALL_PRODUCT = 1e8  # operations. Beyond that, what oneDNN takes to start is lost in what it saves


class Im2col(Lever):
    name = "im2col"
    rival = "channels_last"  # together they are slower than either

    def prepare(self) -> None:
        if self.device.type == "cpu" and _has_volumes(self.task.model):
            self.refuse(
                "does not suit 3-D convolutions: it lays their results out otherwise in memory, which would move the "
                "masks of a dropout"
            )

    def training_pass(self) -> AbstractContextManager[None]:
        return PlainCpuKernels() if self.device.type == "cpu" else nullcontext()

    @classmethod
    def suits(cls, bench: Bench) -> bool:
        flat = any(isinstance(module, nn.Conv1d | nn.Conv2d) for module in bench.task.model.modules())
        return bench.device.type == "cpu" and flat and not _has_volumes(bench.task.model)

    @classmethod
    def propose(cls, bench: Bench, best: Option) -> Option | None:
        trace = bench.trace(best.plan)
        return super().propose(bench, best) if trace and trace.flops.max() < _SMALL_PRODUCT else None


def _has_volumes(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv3d | nn.ConvTranspose3d) for module in model.modules())
