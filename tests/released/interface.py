"""Describes the public interface as JSON, and finds what a later description has lost."""

import dataclasses
import enum
import importlib
import inspect
import typing

import typer
from released.desk import Desk

import checkrein
from checkrein import Agent, ContextPolicy, ToolContext, ToolError
from checkrein.cli import app
from checkrein.evals import Case, Gate, evaluate, replay
from checkrein.testing import ScriptedModel

MODULES = [
    "checkrein",
    "checkrein.evals",
    "checkrein.events",
    "checkrein.models",
    "checkrein.models.local",
    "checkrein.testing",
    "checkrein.tools.builtin",
    "checkrein.trace",
]
# These modules hold internal names too.
SINGLE_NAMES = ["checkrein.models.protocol.TextProtocol", "checkrein.redaction.redact_text"]
# Users are handed these and make none, so their constructors are free to change.
HANDED_OUT = {"Record", "Replay", "Report", "Result", "Trace"}
FOREIGN_BASES = {"BaseChatModel", "BaseModel", "Exception", "StrEnum"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe():
    """Each entry is about one name, object, command or graph."""
    found = {path: _named(path) for path in _paths()}
    objects = _objects()
    for label, value in objects.items():
        found |= _members(label, value)
    for name, command in typer.main.get_command(app).commands.items():
        found[f"checkrein {name}"] = {"parameters": [p for o in command.params for p in _flags(o)]}
    for name in ("graph", "server_graph"):
        found[f"nodes and keys of {name}"] = _graph(getattr(objects["agent"], name))
    return found


def losses(then, now):
    """What a program that was written against the entry `then` would miss in `now`."""
    for aspect, old in then.items():
        new = now.get(aspect, [])
        if aspect == "parameters":
            yield from _parameter_losses(old, new)
        elif aspect == "fields" and [name for name in new if name in old] != old:
            yield f"the fields {old} are now {new}"
        else:
            yield from (f"{item} is gone from its {aspect}" for item in old if item not in new)


def _parameter_losses(old, new):
    """Each parameter is its name, kind and default, with a space between them."""
    old, new = ([text.split(" ", 2) for text in listed] for listed in (old, new))
    today = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in today:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = today.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} was {kind} and is {new_kind}"
        elif kind in POSITIONAL and new_place != place:
            yield f"{name} has moved"
        if not _same_default(default, new_default):
            yield f"the default of {name} was {default} and is {new_default}"
    yield from (f"{name} is new and required" for name, it in today.items() if it[2] == "required")


def _same_default(old, new):
    """A default that a signature does not spell out is "optional", and stands for any other."""
    return old in ("required", new) or (new != "required" and "optional" in (old, new))


def _paths():
    listed = [f"{m}.{name}" for m in MODULES for name in importlib.import_module(m).__all__]
    return [*listed, *SINGLE_NAMES]


def _named(path):
    module, _, name = path.rpartition(".")
    value = getattr(importlib.import_module(module), name)
    if inspect.isfunction(value):
        return _function(value)
    if not inspect.isclass(value):
        return {"members": [member.__name__ for member in typing.get_args(value)]}
    found = {"bases": [base.__name__ for base in value.__mro__[1:-1] if _is_public(base)]}
    if issubclass(value, enum.Enum):
        return found | {"members": [f"{member.name}={member.value}" for member in value]}
    if dataclasses.is_dataclass(value):
        found["fields"] = [f.name for f in dataclasses.fields(value) if not f.name.startswith("_")]
    if name not in HANDED_OUT and (value is ToolError or not issubclass(value, Exception)):
        found["parameters"] = _constructor(value)
    return found


def _is_public(base):
    ours = base.__module__.startswith("checkrein")
    return base.__name__ in checkrein.__all__ if ours else base.__name__ in FOREIGN_BASES


def _constructor(kind):
    if "__init__" in vars(kind):
        return _parameters(kind.__init__)[1:]
    inherited = getattr(kind.__base__, "model_fields", {})
    return [text for text in _parameters(kind) if text.split()[0] not in inherited]


def _function(function):
    """The overloads of `tool` name its options, and its own signature does not."""
    typed = typing.get_overloads(function)[0] if function is checkrein.tool else function
    awaited = ["async" if inspect.iscoroutinefunction(function) else "plain"]
    return {"parameters": _parameters(typed), "kind": awaited}


def _parameters(function):
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            [options] = typing.get_args(parameter.annotation)
            found += [f"{name} KEYWORD_ONLY optional" for name in options.__annotations__]
        elif parameter.kind is not parameter.VAR_KEYWORD:
            found.append(f"{parameter.name} {parameter.kind.name} {_default(parameter)}")
    return found


def _default(parameter):
    if parameter.default is parameter.empty:
        return "optional" if parameter.kind is parameter.VAR_POSITIONAL else "required"
    plain = isinstance(parameter.default, str | int | float | tuple | None)
    return repr(parameter.default) if plain else "optional"


def _objects():
    """One of each thing that users are handed, since some of their classes have no public name."""
    items = []

    def select(offered, room):
        items.extend(offered)
        return ["keep"] * len(offered)

    desk = Desk(None, "t1", context=ContextPolicy(select=select))
    agent, result = desk.agent, desk.run("pay")
    replayed = replay(agent.replace(writes="off", storage=agent.storage), "t1")
    report = evaluate(Agent(ScriptedModel(lambda _: "Yes.")), [Case(task="Well?")], trials=1)
    return {
        "action": result.actions[0],
        "agent": agent,
        "ctx": ToolContext(),
        "divergence": replayed.divergence,
        "gate": Gate(min_success=0.8),
        "item": items[0],
        "model": desk.model,
        "record": next(iter(result.trace)),
        "replay": replayed,
        "report": report,
        "result": result,
        "sample": report.samples[0],
        "score": report.scores["agent"],
        "source": result.sources[0],
        "storage": agent.storage,
        "task": agent.storage.threads()[0],
        "tool_error": ToolError("not_found"),
        "trace": result.trace,
        "usage": result.usage,
        "verdict": Gate(min_success=0.8).choose({"agent": 0.9}),
    }


def _members(label, value):
    foreign = [base for base in type(value).__mro__ if not base.__module__.startswith("checkrein")]
    inherited = {n for base in foreign for n in (*dir(base), *getattr(base, "model_fields", ()))}
    names = [name for name in dir(value) if not name.startswith("_") and name not in inherited]
    methods = {name for name in names if callable(getattr(type(value), name, None))}
    return {f"{label}.{n}": _function(getattr(value, n)) if n in methods else {} for n in names}


def _flags(option):
    default = "required" if option.required else repr(option.default)
    if option.param_type_name == "argument":
        return [f"{option.name} POSITIONAL_ONLY {default}"]
    kind = "FLAG" if option.is_flag else "REPEATED" if option.multiple else "VALUE"
    variable = [f"${option.envvar}"] if option.envvar else []
    return [
        f"{flag} {kind} {default}" for flag in (*option.opts, *option.secondary_opts, *variable)
    ]


def _graph(graph):
    return {
        "nodes": list(graph.get_graph().nodes),
        "state": list(graph.stream_channels_list),
        "input": list(graph.get_input_jsonschema()["properties"]),
        "output": list(graph.get_output_jsonschema()["properties"]),
    }
