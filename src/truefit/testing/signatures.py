"""Checking that a config dataclass keeps up with the class that it configures."""

import inspect
from collections.abc import Iterable, Mapping

_NEVER_COMPARED = frozenset(("self", "_target_"))


def assert_dataclass_signature_match(
    cls: type, datacls: type, ignore_args: Iterable[str] | None = None, remap_args: Mapping[str, str] | None = None
) -> tuple[bool, set[str] | None, set[str] | None]:
    """Compares the names of the two constructors' arguments. A mismatch is returned, not raised.

    `remap_args` renames arguments on either side, and `ignore_args` then leaves some out.
    The result is `(True, None, None)` or `(False, names only in cls, names only in datacls)`.
    """
    renamed, ignored = remap_args or {}, set(ignore_args or ())
    of_class, of_config = (
        {renamed.get(name, name) for name in inspect.signature(kind).parameters.keys() - _NEVER_COMPARED} - ignored
        for kind in (cls, datacls)
    )
    if of_class == of_config:
        return True, None, None
    return False, of_class - of_config, of_config - of_class
