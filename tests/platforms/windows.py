"""Windows' rules for files, for the source of truefit on any system."""

import errno
import os
import sys
import types
from pathlib import Path

import psutil

# What typeshed lacks on Windows is found by `mypy --platform win32`. These are the names that files tempt one to use.
_MISSING = {"O_NOFOLLOW", "O_NONBLOCK", "O_DIRECTORY", "pread", "preadv", "pwrite", "fchmod", "geteuid", "statvfs"}


def impose(monkeypatch):
    if sys.platform == "win32":
        return
    system = types.SimpleNamespace(**vars(sys) | {"platform": "win32"})
    names = {name: value for name, value in vars(os).items() if name not in _MISSING}
    lesser_os = types.SimpleNamespace(**names | {"open": _open, "access": _access, "name": "nt"})
    for name in [name for name in sys.modules if name.startswith(("truefit.checkpoint.", "truefit.memory."))]:
        for attribute, stand_in in (("sys", system), ("os", lesser_os)):
            if hasattr(sys.modules[name], attribute):
                monkeypatch.setattr(sys.modules[name], attribute, stand_in)
    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(Path, name, _unless_open(getattr(Path, name)))


def _open(path, *arguments):
    if Path(path).is_dir():
        raise PermissionError(errno.EACCES, "Permission denied", str(path))
    return os.open(path, *arguments)


def _access(path, mode, *, effective_ids=False):
    if effective_ids:
        raise NotImplementedError("access: effective_ids unavailable on this platform")
    return True


def _unless_open(change):
    def guarded(path, *others, **options):
        held = [Path(file.path) for file in psutil.Process().open_files()]
        if any(file.is_relative_to(Path(each).resolve()) for file in held for each in (path, *others)):
            error = PermissionError(errno.EACCES, "Access is denied", str(path))
            error.winerror = 5 if path.is_dir() else 32
            raise error
        return change(path, *others, **options)

    return guarded
