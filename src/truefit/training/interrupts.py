"""The signals that ask a run to stop, held back until it can be saved."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

# Windows delivers no SIGTERM. Its way to ask a process to stop is Ctrl-Break.
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGBREAK")]


class Interrupted(BaseException):
    """Leaves the loop for the save. It is no Exception, so that nothing on the way takes it for a failure."""


class Interrupts:
    """Once `defer` is called, a first signal only sets `pending`. It takes effect on exit; a second does at once."""

    def __init__(self, all_reduce: Callable[[int | None], int | None] | None = None) -> None:
        """On several ranks, `all_reduce` turns each one's signal into that of any."""
        self.pending: int | None = None
        self.delivered = False
        self._previous: dict[int, Any] = {}
        self._pid, self._all_reduce, self._saves = os.getpid(), all_reduce, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._restore_handlers()
        if self.pending is not None and kind in (None, Interrupted):
            self._deliver(self.pending, None)

    def defer(self, *, saves: bool = True) -> None:
        self._saves = saves
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._note)

    def check(self) -> None:
        pending = self.pending if self._all_reduce is None else self._all_reduce(self.pending)
        if pending is not None:
            self.pending = pending
            raise Interrupted

    def explain_failed_loading(self) -> None:
        """A signal ends the loader's workers too. Of several ranks, one cannot stop by itself."""
        if self._all_reduce is None:
            self.check()

    def _note(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # a loader's worker, which has inherited this handler
            return
        if self.pending is not None:
            self._deliver(number, frame)
        self.pending = number
        # The workers may have got the signal too. torch would report their end by raising in the middle of a save.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        with suppress(OSError):  # Ctrl-C also ends the reader of a pipe, such as tee
            what = "saving, then stopping" if self._saves else "stopping after this update"
            os.write(2, f"\n{signal.Signals(number).name}: {what}. Another stops at once.\n".encode())

    def _restore_handlers(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _deliver(self, number: int, frame: Any) -> None:
        self.delivered = True
        try:
            if callable(handler := self._previous.get(number)):
                handler(number, frame)
        except BaseException as ending:
            raise ending from None
        raise SystemExit(128 + number) from None
