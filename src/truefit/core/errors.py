"""The errors. Each message names the cause and the way out."""

import warnings


class TruefitError(Exception):
    """The base of every error that truefit raises. Exceptions from the user's own code pass through unchanged."""


class ConfigError(TruefitError, ValueError):
    """An argument is wrong."""


class DataError(TruefitError):
    """The data is empty, or not of the form that the Task needs."""


class PlanError(TruefitError):
    """The Plan cannot make the same update as plain PyTorch on this Task."""


class Unsplittable(PlanError):
    """A batch cannot be split exactly. `row` is where the micro-batch that showed it starts, if one did."""

    row: int | None = None

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"The batch cannot be split exactly: {self.cause}. {self.remedy}".strip()


class NeedsSplitCalls(PlanError):
    """A plan that was sized for accumulation has to be made again. Its message is the cause."""


class LeverFailed(PlanError):
    """The same plan without the field named `lever` may work."""

    def __init__(self, message: str, lever: str, cause: str = "") -> None:
        super().__init__(message, lever, cause)
        self.message, self.lever, self.cause = message, lever, cause

    def __str__(self) -> str:
        return self.message


class BudgetError(TruefitError):
    """The run does not fit in memory. `needed` is the smallest budget that works, in bytes, where it is known."""

    def __init__(self, message: str, needed: int | None = None) -> None:
        super().__init__(message)
        self.needed = needed


class NonFiniteError(TruefitError):
    """A loss or gradient is NaN or infinite. The weights are those from before the update."""


class CheckpointError(TruefitError):
    """A checkpoint cannot be written or read, or belongs to another Task."""


class AdapterError(TruefitError):
    """An adapter cannot be added, found, saved or loaded."""


class WorkerError(TruefitError):
    """A worker process died or hung."""


class TruefitWarning(UserWarning):
    """The category of every warning that truefit gives."""


def warn(message: str) -> None:
    warnings.warn(message, TruefitWarning, stacklevel=2)
