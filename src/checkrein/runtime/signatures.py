"""Reads a function's signature, even if an annotation names what only type checkers import."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    def signature(function: Callable[..., Any]) -> inspect.Signature:
        """Return the signature, with a `ForwardRef` for each name that is not defined."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

else:

    def signature(function: Callable[..., Any]) -> inspect.Signature:
        """Return the signature. A name that is not defined can stand only in a string here."""
        return inspect.signature(function)
