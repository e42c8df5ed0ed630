"""Where a module keeps a setting, such as its batch size."""

from collections.abc import Mapping
from typing import Any


class Hyperparameter:
    """An attribute, in whichever of the model, the datamodule and their `hparams` have it. False if none has."""

    def __init__(self, name: str, model: Any, datamodule: Any = None) -> None:
        self.name = name
        places = [place for owner in (model, datamodule) for place in (owner, getattr(owner, "hparams", None))]
        self.is_in_model_and_hparams = all(self._has(place) for place in places[:2])
        self._found = [(place, self._read(place)) for place in places if self._has(place)]

    def __bool__(self) -> bool:
        return bool(self._found)

    def write(self, value: Any) -> None:
        for place, _ in self._found:
            self._write(place, value)

    def put_back(self) -> None:
        for place, value in self._found:
            self._write(place, value)

    def _has(self, place: Any) -> bool:
        if isinstance(place, Mapping):
            return self.name in place
        declared = getattr(type(place), self.name, None)
        return hasattr(place, self.name) and not (isinstance(declared, property) and declared.fset is None)

    def _read(self, place: Any) -> Any:
        return place[self.name] if isinstance(place, Mapping) else getattr(place, self.name)

    def _write(self, place: Any, value: Any) -> None:
        if isinstance(place, Mapping):
            place[self.name] = value  # type: ignore[index]
        else:
            setattr(place, self.name, value)
