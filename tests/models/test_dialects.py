"""The tool definitions that leave the process."""

import json
from datetime import date
from typing import Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field
from support.endpoint import Endpoint, calls

from checkrein import Agent, tool
from checkrein.models.dialects import conservative


class Node(BaseModel):
    title: str
    children: list["Node"] = []


def test_a_conservative_schema_is_sent_and_the_full_one_is_enforced():
    ran = []

    @tool(effect="read")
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
