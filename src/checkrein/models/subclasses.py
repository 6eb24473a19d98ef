"""Looks into the class of a chat model, so that a user's own subclass of it keeps working.

A user may pass any chat model, and it must get both our handling and its own overrides. LangChain
has no interface for that, so each function here reads or builds classes. None of them changes the
user's object or class. `tests/models/test_subclasses.py` checks what they assume.
"""

import functools
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel

M = TypeVar("M", bound=BaseChatModel)


def integrations(model: BaseChatModel) -> list[str]:
    """Return the LangChain packages that the model's class inherits from, the nearest first.

    A model's own answers, such as `get_lc_namespace`, are replaced in subclasses.
    """
    modules = (kind.__module__ for kind in type(model).__mro__ if from_langchain(kind))
    return [name.partition(".")[0] for name in modules if not name.startswith("langchain_core")]


def from_langchain(kind: type) -> bool:
    """Return whether one of LangChain's packages defines this very class."""
    return kind.__module__.startswith("langchain_")


def own_names(model: BaseChatModel) -> set[str]:
    """Return the names that the model's classes outside LangChain's packages define.

    An integration's async and streaming methods never call the sync and plain ones. So an override
    of `_generate`, such as one that masks data, is skipped unless we choose the method that has it.
    """
    return {name for kind in type(model).__mro__ if not from_langchain(kind) for name in vars(kind)}


def uncached_copy(model: M, **changes: Any) -> M:
    """Return a changed copy that works out its cached properties again.

    `ChatAnthropic` caches its SDK clients, and `model_copy` keeps them, so the changes would have
    no effect. A subclass cannot be built anew, since its `__init__` may take other arguments.
    """
    copy = model.model_copy(update=changes)
    for name in list(vars(copy)):
        if isinstance(getattr(type(copy), name, None), functools.cached_property):
            del vars(copy)[name]
    return copy


def copy_with_base(model: BaseChatModel, base: type[M]) -> M:
    """Return a copy whose class also inherits from `base`, below the model's own overrides.

    The class is made at run time, because the user's class is not known before. A wrapper could not
    take the place of the method that an override reaches through `super()`.
    """
    copy: Any = model.model_copy()
    object.__setattr__(copy, "__class__", _with_base(copy.__class__, base))
    return copy  # type: ignore[no-any-return]


@functools.cache
def _with_base(kind: type, base: type) -> type:
    bases = (base,) if issubclass(base, kind) else (kind, base)
    return type(kind.__name__, bases, {"__module__": kind.__module__})
