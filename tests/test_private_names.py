"""The source uses no private name of a dependency, which any release of it may change."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import checkrein

ROOT = Path(checkrein.__file__).parent
# LangChain's manual tells subclasses of its chat models and tools to define these.
HOOKS = {"_generate", "_agenerate", "_stream", "_astream", "_llm_type", "_identifying_params"}
HOOKS |= {"_run", "_arun"}
# The standard library documents these, in spite of their names.
STANDARD = {"_asdict", "_exit"}
# LangGraph keeps its own workings in the configuration under these keys.
INTERNAL_KEY = re.compile(r"__pregel_\w+")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def foreign_names(node, ours):
    """An attribute counts as a dependency's if no code of ours defines it."""
    match node:
        case ast.Import(names):
            return [part for alias in names for part in alias.name.split(".")]
        case ast.ImportFrom(module, names) if not module.startswith("checkrein"):
            return [*module.split("."), *(alias.name for alias in names)]
        case ast.Attribute(ast.Name("self") | ast.Call(ast.Name("super")), name) if name in HOOKS:
            return []
        case ast.Attribute(ast.Call(ast.Name("type")), "_run"):  # what a user's subclass defines
            return []
        case ast.Attribute(_, name) | ast.Call(
            ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(name), *_]
        ):
            return [] if name in ours or name in STANDARD else [name]
        case ast.Constant(str(text)):
            return INTERNAL_KEY.findall(text)
    return []


def uses(sources):
    trees = {place: ast.parse(source) for place, source in sources.items()}
    ours = {name for tree in trees.values() for name in defined_in(tree)} - HOOKS
    return [
        f"{place}:{node.lineno} {name}"
        for place, tree in trees.items()
        for node in ast.walk(tree)
        for name in filter(is_private, foreign_names(node, ours))
    ]


def overrides(kind):
    bases = [base for base in kind.__mro__[1:] if not base.__module__.startswith("checkrein")]
    inherited = {name for base in bases for name in vars(base) if is_private(name)}
    written = defined_in(ast.parse(inspect.getsource(kind)))
    return sorted(inherited.intersection(written) - HOOKS)


def test_no_private_name_of_a_dependency_is_imported_or_used():
    files = sorted(ROOT.rglob("*.py"))
    found = uses({file.relative_to(ROOT): file.read_text("utf-8") for file in files})
    assert not found, "\n".join(found)


def test_no_private_method_of_a_dependency_is_overridden():
    found = []
    for file in sorted(ROOT.rglob("*.py")):
        body = ast.parse(file.read_text("utf-8")).body
        module = ".".join(file.relative_to(ROOT.parent).with_suffix("").parts)
        for node in (node for node in body if isinstance(node, ast.ClassDef)):
            kind = getattr(importlib.import_module(module.removesuffix(".__init__")), node.name)
            found += [f"{node.name}.{name}" for name in overrides(kind)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("import lib._inner", 1),
        ("from lib._inner import _name", 2),
        ("client._session.close()", 1),
        ("getattr(client, '_session', None)", 1),
        ("model._llm_type", 1),
        ("config['__pregel_call']", 1),
        ("from checkrein.agent import _name", 0),
        ("self._own = 1; other._own; super()._generate(); kind.__name__", 0),
    ],
)
def test_the_check_tells_their_names_from_ours(source, count):
    assert len(uses({"sample": source})) == count
