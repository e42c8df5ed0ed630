"""SIGINT and SIGTERM, held back until the run can be saved."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(BaseException):
    """Leaves the loop for the save. It is no Exception, so that nothing on the way takes it for a failure."""


class Interrupts:
    """Once `hold` is called, a first signal only sets `pending`. It takes effect on exit; a second does at once."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._let_go()
        if self.pending is not None and kind in (None, Interrupted):
            self._deliver(self.pending, None)

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._note)

    def check(self) -> None:
        if self.pending is not None:
            raise Interrupted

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
            os.write(2, f"\n{signal.Signals(number).name}: saving, then stopping. Another stops at once.\n".encode())

    def _let_go(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _deliver(self, number: int, frame: Any) -> None:
        try:
            if callable(handler := self._previous[number]):
                handler(number, frame)
        except BaseException as ending:
            raise ending from None
        raise SystemExit(128 + number) from None
