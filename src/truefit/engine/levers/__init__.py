"""Ways to make the same update in less time or memory.

A new one is a file with a `Lever`, a line in this list, and a field of the Plan.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from truefit.core.plan import Plan
from truefit.engine.levers.channels_last import ChannelsLast
from truefit.engine.levers.chunked_loss import ChunkedLoss
from truefit.engine.levers.compile import Compile
from truefit.engine.levers.fused import Fused
from truefit.engine.levers.im2col import Im2col
from truefit.engine.levers.lever import Lever
from truefit.engine.levers.onednn import OneDnn
from truefit.engine.levers.trim import Trim

# In the order in which the planner tries them, and in which their contexts are entered.
LEVERS: list[type[Lever]] = [
    ChunkedLoss,
    OneDnn,
    Trim,
    ChannelsLast,
    Im2col,
    Compile,
    Fused,
]


def levers_of(plan: Plan) -> list[type[Lever]]:
    return [lever for lever in LEVERS if getattr(plan, lever.name)]


def nested(contexts: Sequence[AbstractContextManager[None]]) -> AbstractContextManager[None]:
    """As one. It is on the path of every update, so none or one takes no stack."""
    return _stacked(contexts) if len(contexts) > 1 else contexts[0] if contexts else nullcontext()


@contextmanager
def _stacked(contexts: Sequence[AbstractContextManager[None]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
