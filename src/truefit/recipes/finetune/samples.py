"""The samples that were read, their classes, and which of them are held out."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from truefit.core.arguments import counted
from truefit.core.errors import DataError
from truefit.recipes.finetune.folders import composed
from truefit.recipes.finetune.read_context import BadSample, ReadContext
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.wording import listed, quoted, say, shown

Indices = NDArray[np.int64]

_Source = TypeVar("_Source")

_NUMBER = re.compile(r"[+-]?[0-9]{1,18}([.,][0-9]{1,18})?([eE][+-]?0?[0-9])?")
# Zeros in front may be part of a code, and three after a separator may be thousands.
_WHOLE_NUMBER = re.compile(r"[+-]?(0([.,]0+)?|[1-9][0-9]*([.,](0{1,2}|0{4,}))?|[0-9]([.,][0-9]+)?[eE].*)")
_USUAL_SHARE = 0.1
_LONGEST_LABEL = 1000
_MOST_CLASSES = 100_000
_FEW_CLASSES = 20


class Samples:
    """Training samples, then any that were given for validation.

    Attributes:
        classes: name → number, in the order found.
        labels: each sample's number, if they have classes.
        validation_from: the index of the first that was given for validation.
    """

    def __init__(self, context: ReadContext) -> None:
        self.rows = context.spool()
        self.classes: dict[str, int] = {}
        self.labels = array("i")
        self.validation_from: int | None = None
        self._spellings: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def gather(self, read: Callable[[_Source], None], train: _Source, validation: _Source | None) -> None:
        """`read` adds the samples of one part."""
        read(train)
        if validation is not None:
            say(f"Validation data: {shown(validation)}")
            self.validation_from = len(self)
            read(validation)

    def expect(self, labels: Iterable[str]) -> None:
        """The most common spelling of each class among these is the right one."""
        for name, _ in Counter(composed(label).strip()[:_LONGEST_LABEL] for label in labels).most_common():
            self._spellings.setdefault(_spelling(name), name)

    def add(self, row: bytes, label: str | None = None) -> None:
        if label is not None:
            self.labels.append(self._number(label))
        self.rows.append(row)

    def class_names(self) -> list[str]:
        """Sorted, and by value if all are whole numbers."""
        numbered = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in self.classes)
        return sorted(self.classes, key=int) if numbered else sorted(self.classes)

    def require_enough(self, settings: Settings, noun: str) -> None:
        training = len(self) if self.validation_from is None else self.validation_from
        data = shown(settings.data)
        if not training:
            raise DataError(f"{data} has no {noun} to train on. Check the path.")
        if self.validation_from == len(self):
            raise DataError(f"The validation data has no {noun}. Fill it, or leave it out to have some held out.")
        if len(self.classes) == 1:
            raise DataError(f"{data} has one class, {listed(self.classes)}. A classifier needs two or more.")
        if len(self.classes) > max(0.9 * training, _FEW_CLASSES):
            raise DataError(
                f"{data} has {len(self.classes):,} classes for {counted(training, noun)}: {listed(self.classes)}. "
                "A label must name a class that samples share. Is it the right column?"
            )
        counts = np.bincount(self.labels, minlength=len(self.classes))
        if lone := [name for name, number in self.classes.items() if counts[number] == 1]:
            say(f"A class with one sample may be a slip, or a row of totals: {listed(lone)}.")

    def _number(self, label: str) -> int:
        if len(label) > _LONGEST_LABEL:
            raise BadSample(f"its label has over {_LONGEST_LABEL:,} characters")
        if not (name := composed(label).strip()):
            raise BadSample("its label is empty")
        if name in self.classes:
            return self.classes[name]
        spelling = _spelling(name)
        known = self._spellings.get(spelling, name)
        if known != name and not all(_is_whole_number(each) for each in (known, name)):
            raise BadSample(
                f"its class {quoted(name)} differs from {quoted(known)} in form alone. "
                "Spell them alike, or clearly apart"
            )
        if known in self.classes:  # one number, which goes by its shortest spelling
            if len(name) < len(known):
                self._spellings[spelling] = name
                self.classes = {name if each == known else each: number for each, number in self.classes.items()}
            return self.classes[self._spellings[spelling]]
        if self.validation_from is not None:
            raise BadSample(f"its class {quoted(name)} is found only in the validation data")
        if len(self.classes) == _MOST_CLASSES:
            raise DataError(f"There are over {_MOST_CLASSES:,} classes, the limit. Is it the right column?")
        self._spellings[spelling], self.classes[name] = name, len(self.classes)
        return self.classes[name]


def _value(name: str) -> Decimal | None:
    return Decimal(name.replace(",", ".")) + 0 if _NUMBER.fullmatch(name) else None


def _is_whole_number(name: str) -> bool:
    return (value := _value(name)) is not None and value == int(value) and bool(_WHOLE_NUMBER.fullmatch(name))


def _spelling(name: str) -> str:
    """The same for names that differ as slips of typing do. Single letters may well be classes in both cases."""
    if (value := _value(name)) is not None:
        return f"{value.normalize():f}"
    plain = "".join(filter(str.isprintable, " ".join(unicodedata.normalize("NFKC", name).split())))
    return (plain if len(name) == 1 else plain.casefold().rstrip(".")) or name


@dataclass(frozen=True)
class Part:
    """A data set that loads each sample when it is asked for."""

    indices: Indices
    load: Callable[[int], Any]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.load(int(self.indices[index]))


def divide(
    count: int, validation_from: int | None, labels: Sequence[int], settings: Settings, most: int
) -> tuple[Indices, Indices]:
    """The indices for training and for validation. By default it holds out a tenth of each class, and about `most`."""
    if validation_from is not None:
        return np.arange(validation_from), np.arange(validation_from, count)
    share = settings.val_share or min(_USUAL_SHARE, most / count)
    classes = np.asarray(labels) if labels else np.zeros(count, np.int8)
    order = np.random.default_rng(settings.seed).permutation(count)
    held = np.zeros(count, bool)
    for members in np.split(order[np.argsort(classes[order], kind="stable")], np.bincount(classes).cumsum()[:-1]):
        held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    if not held.any():
        raise DataError(f"{shown(settings.data)} has too few samples to hold any out. Add more, or give --val-data.")
    return np.flatnonzero(~held), np.flatnonzero(held)
