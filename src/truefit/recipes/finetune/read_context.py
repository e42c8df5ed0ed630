"""What reading the data needs throughout: a place on disk for what is read, and a list of what is bad."""

import os
import re
import tempfile
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from truefit.core.arguments import counted
from truefit.core.errors import ConfigError, DataError
from truefit.recipes.finetune.wording import say, shown

_MOST_SHOWN = 20
_FEWEST_GROUPED = 2  # beside the first


class BadSample(DataError):
    """One row or picture cannot be used. The message is a clause that says why, and any way out."""


class Spool:
    """A list of byte strings in a file with no name. It takes 8 bytes of memory for each."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._ends, self._lock = folder, array("q", [0]), threading.Lock()
        with self._writing():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - the ReadContext closes it

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.read(self._ends[index], self._ends[index + 1])

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))

    @property
    def size(self) -> int:
        return self._ends[-1]

    def append(self, item: bytes) -> None:
        with self._writing():
            self._file.write(item)
        self._ends.append(self.size + len(item))

    def read(self, start: int, stop: int) -> bytes:
        """Of all items, joined."""
        with self._writing(), self._lock:
            self._file.seek(start)
            found = self._file.read(stop - start)
            self._file.seek(self.size)
        return found

    def close(self) -> None:
        with suppress(OSError):  # what could not be written is no longer needed
            self._file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot write in {shown(self._folder)}: {error.strerror}. Put that right, or choose another --out."
            ) from None


class ReadContext:
    """Its spools lie on the disk of `out`, since the usual temporary folder may be memory."""

    def __init__(self, out: Path, *, skip_bad: bool) -> None:
        self.folder = next(folder for folder in (out, *out.absolute().parents) if os.path.lexists(folder))
        self._skip_bad, self._reported = skip_bad, 0
        self._spools: list[Spool] = []
        self.faults, self._places = self.spool(), array("i")  # the length of the place that each starts with

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for spool in self._spools:
            spool.close()

    @property
    def size(self) -> int:
        return sum(spool.size for spool in self._spools)

    def spool(self) -> Spool:
        self._spools.append(Spool(self.folder))
        return self._spools[-1]

    def bad_sample(self, where: str, cause: object) -> None:
        self.faults.append(f"{where}: {str(cause).rstrip('.')}.".encode())
        self._places.append(len(where))
        if not self._skip_bad and len(self.faults) > _MOST_SHOWN:
            self.report_bad_samples()

    def report_bad_samples(self) -> None:
        """Stops for the bad samples so far, or says that they are skipped."""
        count, before = len(self.faults), self._reported
        if count == before:
            return
        self._reported = count
        lines = self._described(range(before, min(count, before + _MOST_SHOWN)), count - before > _MOST_SHOWN)
        more = count - before > _MOST_SHOWN
        if not self._skip_bad:
            start = f"Over {_MOST_SHOWN} bad samples" if more else counted(count, "bad sample")
            raise DataError("\n".join([f"{start}:", *lines, "Correct the data, or pass --skip-bad to go on without."]))
        end = ["  The run's skipped.txt will list them all."] if more else []
        say("\n".join([f"Skipping {counted(count - before, 'bad sample')}:", *lines, *end]))

    def _described(self, indices: range, more: bool) -> list[str]:
        """A line for each mistake, however many samples share it."""
        alike: dict[str, list[tuple[str, str]]] = {}
        for index in indices:
            fault, length = self.faults[index].decode(), self._places[index]
            alike.setdefault(re.sub(r"character \d+", "", fault[length:]), []).append((fault[:length], fault[length:]))
        lines = []
        for (where, cause), *others in alike.values():
            if len(others) < _FEWEST_GROUPED:
                lines += [f"  {where}{cause}", *(f"  {place}{own}" for place, own in others)]
            else:
                lines.append(f"  {where}{cause} The same holds for {'at least ' * more}{len(others)} more.")
        return lines
