"""The tool definitions that leave the process."""

import json
from datetime import date
from typing import Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field
from support.endpoint import Endpoint, calls
from support.providers import Claude, Gemini, Responses

from checkrein import Agent, tool
from checkrein.runtime.definitions import conservative, definition_tokens


class Node(BaseModel):
    title: str
    children: list["Node"] = []


def test_a_conservative_schema_is_sent_and_the_full_one_is_enforced():
    ran = []

    @tool(effect="read", outside=False)
    def plan(
        tree: Node,
        bag: list,
        extras: dict[str, Any],
        span: tuple[int, int],
        kind: Literal["only"],
        day: date | None = None,
        share: float = Field(default=1, gt=0),
    ) -> str:
        """Lay out a plan from a tree of steps."""
        ran.append(share)

    args = {"tree": {"title": "a"}, "bag": [], "extras": {"a": 1}, "span": [1, 2], "kind": "only"}
    with Endpoint(calls(("plan", args | {"share": 0})), calls(("plan", args)), "Done.") as server:
        Agent(server.model(), [plan]).run("Plan.")
    sent = server.requests[0]["tools"][0]["function"]["parameters"]
    assert ran == [1]
    Draft202012Validator(sent).validate(args)
    assert not any(word in json.dumps(sent) for word in ("$ref", "$defs", "anyOf", "prefixItems"))
    fields = sent["properties"]
    assert fields["tree"]["properties"]["title"] == {"type": "string"}
    assert fields["tree"]["properties"]["children"]["items"] == {"type": "object", "properties": {}}
    assert "items" in fields["bag"] and fields["extras"]["properties"] == {}
    assert fields["span"]["items"] == {"type": "integer"}
    assert fields["kind"]["enum"] == ["only"]
    assert "date" in fields["day"]["description"]


@pytest.mark.parametrize(
    ("full", "sent"),
    [
        ({"type": ["array", "null"]}, {"type": "array", "items": {}}),
        ({"enum": [1, 2]}, {"enum": [1, 2], "type": "integer"}),
        ({"$ref": "https://example.com/a.json"}, {}),
        (True, {}),
        (
            {"oneOf": [{"type": "string"}, {"type": "integer"}]},
            {"anyOf": [{"type": "string"}, {"type": "integer"}]},
        ),
        (
            {"allOf": [{"properties": {"a": {}}, "required": ["a"]}, {"properties": {"b": {}}}]},
            {"type": "object", "properties": {"a": {}, "b": {}}, "required": ["a"]},
        ),
    ],
)
def test_each_construct_has_a_plain_form(full, sent):
    function = {"name": "f", "parameters": {"properties": {"x": full}}}
    assert conservative(function)["parameters"]["properties"]["x"] == sent


def by(name, **more):
    return {"properties": {name: {"type": "string"}, **more}, "required": [name, *more]}


def finder(schema, found):
    def find(**given):
        found.append(given)

    settings = {"effect": "read", "outside": False, "description": "Find one order."}
    return tool(find, args_schema={"type": "object", "properties": {}} | schema, **settings)


EITHER = {"oneOf": [by("order_id"), by("email")]}
BRANCHING = {
    "oneOf": EITHER,
    "anyOf": {"anyOf": EITHER["oneOf"]},
    "both": {"oneOf": [by("order_id")], "anyOf": [by("email"), {}]},
    "references": {
        "oneOf": [{"$ref": "#/$defs/Id"}, {"$ref": "#/$defs/Mail"}],
        "$defs": {"Id": by("order_id"), "Mail": by("email")},
    },
    "two unions": {"allOf": [{"anyOf": [by("order_id")]}, {"anyOf": [by("email"), {}]}]},
    "condition": {"if": {"required": ["email"]}, "then": by("email"), "else": by("order_id")},
    "only required": {"anyOf": [{"required": ["order_id"]}, {"required": ["email"]}]},
}


@pytest.mark.parametrize("schema", BRANCHING.values(), ids=BRANCHING)
def test_arguments_that_only_a_branch_declares_are_shown_and_still_checked(schema):
    found = []
    with Endpoint(calls(("find", {})), calls(("find", {"order_id": "A7"})), "Done.") as server:
        Agent(server.model(), [finder(schema, found)]).run("Find it.")
    sent = server.requests[0]["tools"][0]["function"]["parameters"]
    assert sent["properties"].keys() == {"order_id", "email"}
    assert not sent.keys() & {"anyOf", "oneOf", "allOf"}
    assert found == [{"order_id": "A7"}]


@pytest.mark.parametrize("kind", [Responses, Claude, Gemini])
@pytest.mark.parametrize(
    "schema",
    [
        EITHER,
        {"properties": {"key": {"type": "object", **EITHER}}},
        {"properties": {"key": {"anyOf": [*EITHER["oneOf"], {"type": "null"}]}}},
        {"properties": {"keys": {"type": "array", "items": EITHER}}},
    ],
    ids=["top", "inner", "nullable", "items"],
)
def test_no_provider_loses_the_arguments_of_a_union(start, kind, schema):
    server = start(kind)
    required = {"required": [*schema.get("properties", ())]}
    assert Agent(server.spec, [finder(schema | required, [])]).run("Find it.").answer == "Done."
    sent = json.dumps(server.requests[0]["tools"])
    assert '"order_id": {' in sent and '"email": {' in sent


def test_the_model_is_told_which_arguments_go_together():
    ways = [by("number", kind={"const": "card"}), by("iban", kind={"const": "bank"})]
    sent = conservative({"name": "pay", "description": "Pay.", "parameters": {"oneOf": ways}})
    assert sent["description"] == "Pay. (give {number, kind='card'} or {iban, kind='bank'})"
    assert sent["parameters"]["properties"]["kind"] == {"enum": ["card", "bank"], "type": "string"}
    assert sent["parameters"]["required"] == ["kind"]


def test_a_union_that_holds_itself_has_an_end():
    inner = {"type": "object", "$ref": "#/$defs/Rule"}
    rule = {"oneOf": [by("field"), {"properties": {"left": inner, "right": inner}}]}
    sent = conservative({"name": "f", "parameters": {"$defs": {"Rule": rule}, **inner}})
    assert sent["parameters"]["properties"].keys() == {"field", "left", "right"}
    assert len(json.dumps(sent)) < 2000


def test_a_definition_is_estimated_without_what_is_never_sent():
    lean = {"type": "object", "properties": {"id": {"type": "string"}}}
    padded = lean | {"$defs": {f"D{n}": by("name") for n in range(50)}, "examples": [{"id": "7"}]}
    sizes = [definition_tokens({"name": "f", "parameters": each}) for each in (lean, padded)]
    assert sizes[0] == sizes[1] < 60


@pytest.mark.parametrize("given", [89001012345678901234, "89001012345678901234"])
def test_the_model_is_not_asked_again_for_a_number_that_no_spelling_can_carry(given):
    schema = {"properties": {"card": {"type": "integer"}}}
    with Endpoint(calls(("find", {"card": given})), "Sorry.") as server:
        Agent(server.model(), [finder(schema, [])]).run("Find it.")
    told = server.requests[1]["messages"][-1]["content"]
    assert "No other spelling helps" in told and "again" not in told


def test_unused_definitions_take_no_room_in_the_window():
    unused = {"$defs": {f"Record{n}": by("name") for n in range(200)}}
    with Endpoint("Hello.") as server:
        agents = [Agent(server.model(), [finder(by("id") | more, [])]) for more in ({}, unused)]
        lean, padded = (agent.run("Hello.").context[0]["tokens"] for agent in agents)
    assert lean == padded
