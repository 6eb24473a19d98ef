"""A `$ref` means the same to the provider's schema, to repairs, and to a tool's `targets`."""

import pytest

from checkrein.models.dialects import conservative
from checkrein.models.reading import expected_shape
from checkrein.tools.arguments.schemas import declares

PERSON = {"type": "object", "properties": {"email": {"type": "string"}}, "required": ["email"]}
DEFINED = {"Person": PERSON, "a/b": PERSON, "Alias": {"$ref": "#/$defs/Person"}}
DEFINED |= {"Either": {"anyOf": [PERSON]}, "Loop": {"$ref": "#/$defs/Loop"}}


def schema_with(rule):
    return {"type": "object", "properties": {"to": rule}, "required": ["to"], "$defs": DEFINED}


def sent(schema):
    return conservative({"name": "send", "parameters": schema})["parameters"]["properties"]["to"]


@pytest.mark.parametrize("place", ["Person", "a~1b", "Alias", "Either/anyOf/0"])
def test_a_reference_is_followed_however_it_is_spelt(place):
    schema = schema_with({"$ref": f"#/$defs/{place}"})
    assert sent(schema) == PERSON
    assert expected_shape(schema) == '{"to": {"email": string}}'
    assert declares(schema, "to.email") and not declares(schema, "to.mail")


def test_fields_beside_a_reference_add_to_those_of_its_target():
    schema = schema_with({"$ref": "#/$defs/Person", "properties": {"name": {"type": "string"}}})
    assert [*sent(schema)["properties"]] == ["email", "name"]
    assert expected_shape(schema) == '{"to": {"email": string, "name": string (optional)}}'
    assert declares(schema, "to.email") and declares(schema, "to.name")


def test_a_misspelt_target_is_found_in_a_schema_that_holds_itself():
    node = {"type": "object", "properties": {"email": {}, "boss": {"$ref": "#/properties/to"}}}
    again = {"$ref": "#/properties/to"}
    schema = schema_with(node)
    schema["properties"]["cc"] = {"anyOf": [again, {"type": "array", "items": again}]}
    assert declares(schema, "cc.boss.boss.email") and not declares(schema, "cc.boss.boss.mail")


@pytest.mark.parametrize("reference", ["#/$defs/Loop", "#/$defs/Either/anyOf/9", "other.json#/a"])
def test_a_reference_that_leads_nowhere_names_no_field(reference):
    schema = schema_with({"$ref": reference})
    assert not sent(schema).get("properties") and "email" not in expected_shape(schema)
