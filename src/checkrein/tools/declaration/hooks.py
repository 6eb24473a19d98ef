"""Tells when a hook was written for another hook's place, where it would judge the wrong thing."""

import inspect
from collections.abc import Sequence
from contextlib import suppress

from checkrein.runtime.signatures import signature

_NAMES = {
    **dict.fromkeys(("principal", "who", "user", "caller"), "principal"),
    **dict.fromkeys(("args", "arguments"), "args"),
    **dict.fromkeys(("ctx", "context"), "ctx"),
}
_TYPES = {"Principal": "principal", "ToolContext": "ctx", "dict": "args"}


def is_mixed_up(hook: object, wanted: Sequence[str]) -> bool:
    """Return whether a parameter's type or name expects something else than it gets."""
    if callable(hook):
        with suppress(ValueError):  # a built-in does not tell
            required = [
                each
                for each in signature(hook).parameters.values()
                if each.default is each.empty and each.kind < each.VAR_POSITIONAL
            ]
            pairs = zip(map(_expects, required), (*wanted, "ctx"), strict=False)
            return any(expected not in (None, given) for expected, given in pairs)
    return False


def _expects(parameter: inspect.Parameter) -> str | None:
    kind = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
    annotation = getattr(kind, "__name__", str(kind))
    return _TYPES.get(annotation.partition("[")[0]) or _NAMES.get(parameter.name.strip("_"))
