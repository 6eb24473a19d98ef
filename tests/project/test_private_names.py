"""The source leans on a dependency's internals, which any release may change, only where listed."""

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
STANDARD = {"_asdict", "_exit", "_replace"}
# LangGraph keeps its own workings in the configuration under these keys.
INTERNAL_KEY = re.compile(r"__pregel_\w+")
# Each use is explained in its file, and has a test that fails if the dependency changes.
PRIVATE_NAMES = {"models/endpoint.py": {"_get_request_payload"}}
# A trick reaches internals through public names. A file may use exactly those that it has here.
TRICKS = {
    "models/absence.py": {"changes the environment"},
    "models/subclasses.py": {
        "swaps a class",
        "makes a class",
        "reads a module's name",
        "reads bases",
    },
    "runtime/callbacks.py": {"searches the context", "uses the child config"},
    "tools/builtin/mcp_lines.py": {"registers a codec"},
    # These know a class or a frame by its name, so that its package need not be imported.
    "models/faults.py": {"reads bases"},
    "tools/declaration/injection.py": {"reads bases"},
    "tools/declaration/later.py": {"reads a module's name"},
    "tools/faults.py": {"reads bases"},
    # LangGraph's stream handlers have no public class, and a sub-agent's text must not reach them.
    "graph/delegation.py": {"reads a module's name"},
    "runtime/langgraph.py": {"uses the child config"},
}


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
        if name not in PRIVATE_NAMES.get(place, ())
    ]


def trick_of(node):
    match node:
        case ast.Attribute(_, "__class__" | "__bases__", ast.Store()):
            return "swaps a class"
        case ast.Call(ast.Name("setattr") | ast.Attribute(_, "__setattr__"), arguments) if any(
            getattr(each, "value", None) in ("__class__", "__bases__") for each in arguments
        ):
            return "swaps a class"
        case ast.Call(ast.Name("type") | ast.Call(ast.Name("type")), [_, _, _]):
            return "makes a class"
        case ast.Attribute(_, "new_class") | ast.alias("new_class") | ast.keyword("__base__"):
            return "makes a class"
        case ast.Attribute(_, "__module__" | "f_globals") | ast.Constant("__module__"):
            return "reads a module's name"
        case ast.Attribute(_, "__mro__" | "mro" | "getmro" | "__bases__"):
            return "reads bases"
        case ast.Attribute(ast.Name("codecs"), "register"):
            return "registers a codec"
        case ast.ImportFrom("codecs", names) if any(each.name == "register" for each in names):
            return "registers a codec"
        case ast.alias("var_child_runnable_config") | ast.Attribute(_, "var_child_runnable_config"):
            return "uses the child config"
        case ast.Attribute(ast.Call(ast.Name("copy_context")), "items" | "keys" | "values"):
            return "searches the context"
        case (
            ast.Subscript(ast.Attribute(_, "environ"), _, ast.Store() | ast.Del())
            | ast.Attribute(ast.Attribute(_, "environ"), "update" | "setdefault" | "pop")
            | ast.Attribute(ast.Name("os"), "putenv")
        ):
            return "changes the environment"
    return None


def tricks_in(source):
    return set(map(trick_of, ast.walk(ast.parse(source)))) - {None}


def source_files():
    files = sorted(ROOT.rglob("*.py"))
    return {file.relative_to(ROOT).as_posix(): file.read_text("utf-8") for file in files}


def overrides(kind):
    bases = [base for base in kind.__mro__[1:] if not base.__module__.startswith("checkrein")]
    inherited = {name for base in bases for name in vars(base) if is_private(name)}
    written = defined_in(ast.parse(inspect.getsource(kind)))
    return sorted(inherited.intersection(written) - HOOKS)


@pytest.mark.slow
def test_no_private_name_of_a_dependency_is_imported_or_used():
    found = uses(source_files())
    assert not found, "\n".join(found)


def test_each_trick_stays_in_the_file_that_is_listed_for_it():
    found = {place: tricks_in(source) for place, source in source_files().items()}
    assert {place: tricks for place, tricks in found.items() if tricks} == TRICKS


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("source", "trick"),
    [
        ("graph.__class__ = Guarded", "swaps a class"),
        ("object.__setattr__(copy, '__class__', kind)", "swaps a class"),
        ("setattr(kind, '__bases__', bases)", "swaps a class"),
        ("type('Wired', (kind, Wire), {})", "makes a class"),
        ("type(kind)('Wired', (kind, Wire), {})", "makes a class"),
        ("types.new_class('Wired', bases)", "makes a class"),
        ("create_model('Wired', __base__=bases)", "makes a class"),
        ("type(handler).__module__.startswith('langgraph')", "reads a module's name"),
        ("getattr(kind, '__module__')", "reads a module's name"),
        ("type(model).__mro__", "reads bases"),
        ("codecs.register(search)", "registers a codec"),
        ("from codecs import register", "registers a codec"),
        ("from lib import var_child_runnable_config as var", "uses the child config"),
        ("copy_context().items()", "searches the context"),
        ("os.environ['KEY'] = 'none'", "changes the environment"),
        ("os.environ.update(keys)", "changes the environment"),
        ("type(x).__name__; x.__class__; copy_context().run(f); os.environ['KEY']", None),
        ("object.__setattr__(self, 'items', []); atexit.register(f)", None),
    ],
)
def test_the_check_tells_a_trick_from_plain_use(source, trick):
    assert tricks_in(source) == {trick} - {None}
