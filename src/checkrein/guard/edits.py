"""Turns an approver's edit into arguments for the tool.

The approver edits the values that they were shown, which validators have already converted.
"""

from contextlib import suppress
from typing import Any

from checkrein.errors import ToolError
from checkrein.guard.context import CallContext
from checkrein.guard.hooks import validate
from checkrein.runtime.digests import digest
from checkrein.tools.arguments.forms import nodes, normal
from checkrein.tools.declaration.contract import Contract

Leaf = tuple[tuple[str, ...], str]  # the path of a scalar, and its key


async def args_for_edit(
    edit: dict[str, Any], given: dict[str, Any], contract: Contract, context: CallContext
) -> dict[str, Any]:
    """Return the arguments that give the tool what `edit` says. They replace those `given`."""

    async def leaves_from(args: dict[str, Any]) -> set[Leaf]:
        return _leaves((await validate(contract, args, context)).shown)

    wanted, as_written = _leaves(edit), set[Leaf]()
    with suppress(ToolError):
        as_written = await leaves_from(edit) & wanted
    with suppress(ToolError):
        old = await validate(contract, given, context)
        args: dict[str, Any] = _restored(edit, old.shown, old.args)
        after = await leaves_from(args)
        # A set, or a validator that sorts, moves items. Then the wrong one may have been put back.
        if as_written <= after and not _revives(_leaves(old.shown), wanted, after):
            return args
    return edit


def is_same(one: Any, other: Any) -> bool:
    return _key(one) == _key(other)


def _restored(edited: Any, shown: Any, given: Any) -> Any:
    """`edited`, with what it leaves as it was `shown` put back as it was `given`.

    Validated again, a shown value would be converted twice, and a shown default might not pass.
    """
    if is_same(edited, shown):
        return given
    parts = (edited, shown, given)
    if all(isinstance(part, list) for part in parts) and len(shown) == len(given):
        places = {_key(item): place for place, item in enumerate(shown)}
        items = ((item, places.get(_key(item), at)) for at, item in enumerate(edited))
        return [_restored(v, shown[at], given[at]) if at < len(given) else v for v, at in items]
    if all(isinstance(part, dict) for part in parts) and given.keys() <= shown.keys():
        return {
            name: _restored(item, shown[name], given[name]) if name in given else item
            for name, item in edited.items()
            if name in given or name not in shown or not is_same(item, shown[name])
        }
    return edited


def _leaves(value: Any) -> set[Leaf]:
    return {(path, _key(v)) for path, v in nodes(value) if not isinstance(v, dict | list)}


def _revives(*sets: set[Leaf]) -> bool:
    """Whether a value that the edit has replaced is back, in any place of its list."""
    before, wanted, after = (
        {(tuple(step for step in path if not step.isdigit()), key) for path, key in leaves}
        for leaves in sets
    )
    named = {path for path, _ in wanted}
    return any(path in named for path, _ in (before - wanted) & after)


def _key(value: Any) -> str:
    return digest(normal(value))
