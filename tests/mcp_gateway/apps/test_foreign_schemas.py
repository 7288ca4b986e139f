import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_site.errors import Invalid
from mcp_gateway.apps.foreign_schemas import foreign_parser, plain_schema, signature
from tests.support.web_server import web_server

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def parse(schema, arguments):
    return foreign_parser(schema, plain_schema(schema))(arguments)


def test_references_and_root_unions_become_one_plain_object():
    point = {"type": "object", "properties": {"x": NUMBER, "next": {"$ref": "#/$defs/point"}}}
    schema = {
        "$defs": {"point": point},
        "properties": {"tags": {"type": ["array", "null"]}, "if": {"anyOf": [TEXT, {"type": "null"}]}},
        "oneOf": [
            {"properties": {"at": {"$ref": "#/$defs/point"}}, "required": ["at"]},
            {"properties": {"name": TEXT}, "required": ["name"]},
        ],
    }

    at = {"type": "object", "properties": {"x": NUMBER, "next": {"type": "object", "additionalProperties": True}}}
    properties = {"tags": {"type": "array", "items": {}}, "if": TEXT, "at": at, "name": TEXT}
    assert plain_schema(schema) == {"type": "object", "properties": properties}
    assert parse(schema, {"at": '{"x": "1"}'}) == {"at": {"x": 1}}
    with pytest.raises(Invalid):
        parse(schema, {"tags": []})


def test_references_that_expand_exponentially_are_limited():
    levels = {str(n): {"properties": {k: {"$ref": f"#/$defs/{n + 1}"} for k in "abcdefghij"}} for n in range(12)}
    assert len(json.dumps(plain_schema({"$defs": levels, "$ref": "#/$defs/0"}))) < 50_000


def test_a_remote_reference_is_never_fetched():
    with web_server() as site:
        schema = {"type": "object", "properties": {"a": {"$ref": f"{site.url}/schema.json"}}}
        assert parse(schema, {"a": 1}) == {"a": 1}
    assert site.requests == []


def test_patterns_are_left_to_the_server():
    choices = [{"type": "string", "pattern": r"^(a+)+$"}, {"type": "string", "pattern": r"^\p{L}+$"}]
    assert parse({"properties": {"a": {"oneOf": choices}}}, {"a": "a" * 99 + "b"})


KEYWORDS = [
    "type",
    "properties",
    "items",
    "required",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "$defs",
    "enum",
    "const",
    "additionalProperties",
    "a",
]
WORDS = st.sampled_from(["object", "array", "string", "null", "a", "#", "#/$defs/a", "#/anyOf/0", "#/properties"])
NONSENSE = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(0, 1),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYWORDS), NONSENSE), NONSENSE)
def test_a_broken_schema_never_crashes_the_parser(inner, value):
    for schema in (inner, {"properties": {"a": inner}}):
        plain = plain_schema(schema)
        assert plain.keys() <= {"type", "properties", "required", "additionalProperties"}
        assert isinstance(signature(plain), str)
        try:
            assert isinstance(parse(schema, {"a": value}), dict)
        except Invalid as error:
            assert error.details["schema"] == plain  # noqa: PT017
