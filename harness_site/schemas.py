"""JSON Schemas in the plain form that every host and provider accepts, and parsing of arguments as models send them."""

import functools
import re
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import msgspec

from harness_site.errors import HarnessError, Invalid
from harness_site.inlining import Schema as Schema
from harness_site.inlining import inlined
from harness_site.text import json_decode

T = TypeVar("T")


@functools.cache
def schema_of(kind: Any, *, output: bool = False) -> Schema:
    """The type's schema with references inlined. In an input schema, an optional value is just not required."""

    def tidy(node: Any) -> Any:
        if not isinstance(node, dict):
            return [tidy(item) for item in node] if isinstance(node, list) else node
        if isinstance(node.get("title"), str):  # A struct's docstring is for readers of the code.
            node.pop("description", None)
        if isinstance(node.get("type"), str):  # A union may be published as one type, and still accept the others.
            node.pop("anyOf", None)
        elif isinstance(node.get("enum"), list):
            node["type"] = "string"
        return {key: tidy(value) for key, value in node.items() if key != "default" or value not in ("", [], {})}

    return inlined(tidy(msgspec.json.schema(kind)), also=("exclusiveMinimum",), nullable=output)


def _types(schema: Schema) -> set[str]:
    """The JSON types that the schema allows. It allows a string unless it says otherwise."""
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return {name for choice in choices if isinstance(choice, dict) for name in _types(choice)}
    declared = schema.get("type", "string")
    return {declared} if isinstance(declared, str) else set(declared)


def unwrap(value: Any, schema: Any) -> Any:
    """Decode values that a host wrapped in a JSON string, only where the schema allows no string."""
    if not isinstance(schema, dict) or schema.get("type") == "string":
        return value
    if isinstance(value, str) and "string" not in _types(schema):
        try:
            value = json_decode(value)
        except HarnessError:
            return value
    if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
        return int(value)  # To JSON Schema 5.0 is an integer, and some hosts have no other way to write one.
    if isinstance(value, list):
        return [unwrap(item, schema.get("items")) for item in value]
    if isinstance(value, dict):
        properties, others = schema.get("properties", {}), schema.get("additionalProperties")
        return {name: unwrap(item, properties.get(name, others)) for name, item in value.items()}
    return value


def _given(value: Any, schema: Schema) -> Any:
    """Drop fields that mean "not given": null, or "" where that is not a valid value. Free-form values are kept."""
    if isinstance(value, list) and "properties" in schema.get("items", ()):
        return [_given(item, schema["items"]) for item in value]
    if not (isinstance(value, dict) and "properties" in schema):
        return value
    kept = {}
    for name, item in value.items():
        field = schema["properties"].get(name, {})
        is_blank = item == "" and ("enum" in field or "minLength" in field or "string" not in _types(field))
        if item is not None and not (is_blank and name not in schema.get("required", ())):
            kept[name] = item if isinstance(item, str) else _given(item, field)
    return kept


def _fields_at(path: str, schema: Schema) -> str:
    """The fields of the innermost object on a path such as `$.steps[0].tool`."""
    for name in re.findall(r"\.(\w+)", path):
        inner = schema["properties"].get(name, {})
        if "properties" not in (inner := inner.get("items", inner)):
            break
        schema = inner
    return ", ".join(name + "?" * (name not in schema.get("required", ())) for name in schema["properties"]) or "none"


def parser_for(kind: type[T]) -> Callable[[Any], T]:
    """A function that reads a JSON object as the struct `kind`, or raises `Invalid` naming the field."""
    schema = schema_of(cast(Hashable, kind))

    def parse(arguments: Any) -> T:
        arguments = _given(unwrap(arguments, schema), schema)
        try:
            return msgspec.convert({} if arguments is None else arguments, kind)
        except msgspec.ValidationError as error:
            fields = _fields_at(str(error).partition(" - at `$")[2], schema)
            raise Invalid(
                f"{str(error).replace('$.', '')}. The fields are: {fields}.", code="invalid_arguments"
            ) from None

    return parse
