"""Other servers' input schemas: simplified for models and hosts, and used to check arguments."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from harness_site.errors import Invalid
from harness_site.inlining import Schema, inlined, union
from harness_site.schemas import unwrap
from harness_site.text import json_text, shorten

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

ANY_OBJECT: Schema = {"type": "object", "properties": {}, "additionalProperties": True}


def plain_schema(schema: Schema) -> Schema:
    """An object with `properties`, no references or conditions, no union at the root, and `items` on each array."""
    plain = inlined(schema)
    properties = plain.get("properties", {})
    choices = [choice.get("properties", {}) for choice in plain.pop("anyOf", ())]
    for name in dict.fromkeys(name for choice in choices for name in choice if name not in properties):
        properties[name] = union([choice[name] for choice in choices if name in choice])
    kept: Schema = {key: plain[key] for key in ("required", "additionalProperties") if key in plain}
    return {"type": "object", "properties": properties, **kept}


def signature(schema: Schema) -> str:
    """The fields of a plain object schema, as `key: string, limit?: integer`."""

    def type_of(field: Schema) -> str:
        if "anyOf" in field:
            return " | ".join(map(type_of, field["anyOf"]))
        if "enum" in field:
            return " | ".join(map(json_text, field["enum"]))
        if field.get("type") == "array":
            item = type_of(field.get("items", {}))
            return f"({item})[]" if " | " in item else f"{item}[]"
        return f"{{{signature(field)}}}" if field.get("properties") else str(field.get("type", "any"))

    required, fields = schema.get("required", ()), schema.get("properties", {})
    return ", ".join(f"{name}{'?' * (name not in required)}: {type_of(field)}" for name, field in fields.items())


@functools.cache
def _without_pattern_checks(dialect: Any) -> Any:
    """Patterns use JavaScript's syntax, and a slow one would stall the process, so the server checks them.

    The server also checks `not`, `if` and `oneOf`, inside which a skipped pattern could refuse valid arguments.
    """
    from jsonschema.validators import extend

    ignored = dict.fromkeys(("pattern", "not", "if"), lambda *_: ())
    return extend(dialect, ignored | {"oneOf": dialect.VALIDATORS.get("anyOf")})  # type: ignore[no-untyped-call]


def _validator(schema: Schema) -> "Validator":
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    # An empty registry: the default one would fetch a `$ref` that is a URL.
    validator: Validator = _without_pattern_checks(validator_for(schema, Draft202012Validator))(
        schema, registry=Registry()
    )
    return validator


def foreign_parser(schema: Schema, plain: Schema) -> Callable[[Any], dict[str, Any]]:
    """A function that checks arguments against the server's own schema, or raises `Invalid` with the plain one."""
    validator = functools.cache(lambda: _validator(schema))

    def problem_with(arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return "The arguments must be a JSON object"
        try:
            error = next(validator().iter_errors(arguments), None)
        except Exception:  # The schema is broken or points elsewhere. Leave the check to the server.
            return ""
        if not error:
            return ""
        where, problem = ".".join(map(str, error.absolute_path)), shorten(error.message, 300)
        return f"{where}: {problem}" if where else problem

    def parse(arguments: Any) -> dict[str, Any]:
        given: dict[str, Any] = unwrap({} if arguments is None else arguments, plain)
        if (problem := problem_with(given)) and isinstance(given, dict):
            # Models write null for an argument that they omit.
            given = {name: value for name, value in given.items() if value is not None}
            problem = problem_with(given)
        if problem:
            fields = shorten(signature(plain), 1000) or "none"
            raise Invalid(f"{problem}. The fields are: {fields}.", code="invalid_arguments", schema=plain)
        return given

    return parse
