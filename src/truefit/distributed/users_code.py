"""The user's own modules go to a worker as they are now. Imported there, they would have other globals."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

import cloudpickle


def own_modules() -> list[ModuleType]:
    """Those beside the script or under the working folder, and those that no import would find."""
    homes = tuple(f"{Path(folder).absolute()}/" for folder in (".", *sys.path[:1]))
    libraries = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    found = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType and module.__name__ == name else None
        top = name.partition(".")[0]
        if isinstance(file, str) and file.endswith(".py") and top != "truefit" and name != "__main__":
            installed = file.startswith(libraries) or "-packages/" in file
            if not installed and (str(Path(file).absolute()).startswith(homes) or not _can_import(top)):
                found.append(module)
    return found


@contextmanager
def by_value(modules: list[ModuleType]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _can_import(name: str) -> bool:
    return name != "__main__" and any(finder.find_spec(name, None) for finder in sys.meta_path)
