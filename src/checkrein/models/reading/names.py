"""Finds the tool that a written name means. Prefixes and case may differ, but a typo may not."""

import re
from collections.abc import Collection

_PREFIX = re.compile(
    r"(?:(?:functions?|tools?|default_api|tool_call)(?:::|[.:/=>])\s*|functions_+)+", re.I
)
_SUFFIX = re.compile(r"<[|｜/].*|:\d+\Z|\(\)\Z|\.call\Z", re.S)
_SEPARATORS = re.compile(r"[-_\s\\]")
_UNSENDABLE = re.compile(r"[^A-Za-z0-9_-]")


def same_name(written: str, names: Collection[str]) -> str | None:
    """The one name that differs from `written` in nothing but case and separators."""
    if written in names:
        return written
    folded = _SEPARATORS.sub("", written).lower()
    matches = [name for name in names if _SEPARATORS.sub("", name).lower() == folded]
    return matches[0] if len(matches) == 1 else None


def bare_name(written: str) -> str:
    name = _SUFFIX.sub("", written[:200].strip()).strip(" \n\t\"'`*<>")
    return name[prefix.end() :] if (prefix := _PREFIX.match(name)) else name


def known_name(written: str, names: Collection[str]) -> str | None:
    if written in names:
        return written
    name = bare_name(written)
    half = name[: len(name) // 2]
    return same_name(name, names) or (half if half * 2 == name and half in names else None)


def unknown_name(written: str, names: Collection[str]) -> str:
    """Respell an unknown name so that providers accept it, and so that it matches no tool."""
    name = _UNSENDABLE.sub("_", bare_name(written))[:56] or "unnamed"
    return f"unknown_{name}" if name in names else name
