"""Other servers' input schemas: made plain for models and hosts, and used to check arguments."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from harness_site.errors import Invalid
from harness_site.schemas import Schema, unwrap
from harness_site.text import json_text, shorten

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

ANY_OBJECT: Schema = {"type": "object", "properties": {}, "additionalProperties": True}
# A few references to references can stand for millions of nodes.
MAX_INLINED = 200
MAX_DEPTH = 24
# What describes a value and is taken by every host and provider.
_KEPT = {
    **dict.fromkeys(("description", "format", "pattern"), str),
    **dict.fromkeys(("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"), int | float),
    "enum": list,
    "default": str | int | float | list | dict,
}


def _of_type(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()


def _pointed_at(root: Schema, reference: str) -> Any:
    """A part of this very schema. Any other address stands for anything, and is never fetched."""
    node: Any = root
    for part in unquote(reference).split("/")[1:]:
        named = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        node = _of_type(named, dict).get(part.replace("~1", "/").replace("~0", "~"))
    return node if reference.partition("/")[0] == "#" else {}


def _both(first: Schema, second: Schema) -> Schema:
    merged = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | second["properties"]
    if "required" in first and "required" in second:
        merged["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    return merged


def _either(choices: list[Schema]) -> Schema:
    choices = list({json_text(choice): choice for choice in choices if choice.get("type") != "null"}.values())
    if len(choices) > 1:
        return {"anyOf": choices}
    return choices[0] if choices else {}


def _inlined(root: Schema) -> Schema:
    references = itertools.count()

    def walk(node: Any, within: tuple[str, ...]) -> Schema:
        """`within` has an item for each level above: the reference that led there, if one did."""
        if not isinstance(node, dict):
            return {}
        plain = {key: node[key] for key, kind in _KEPT.items() if isinstance(node.get(key), kind)}
        if "const" in node:
            plain["enum"] = [node["const"]]
        if len(within) > MAX_DEPTH:
            return plain
        below = (*within, "")
        declared = node.get("type")
        types = [name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)]
        if isinstance(node.get("properties"), dict):
            plain["properties"] = {name: walk(value, below) for name, value in node["properties"].items()}
        if required := [name for name in _of_type(node.get("required"), list) if isinstance(name, str)]:
            plain["required"] = required
        if others := node.get("additionalProperties"):
            plain["additionalProperties"] = walk(others, below) or True

        def typed(name: str) -> Schema:
            if name == "array":
                return {"type": name, "items": walk(node.get("items"), below)}
            is_free_form = name == "object" and not node.get("properties") and others is not False
            return {"type": name, "additionalProperties": True} if is_free_form else {"type": name}

        parts = [_either([typed(name) for name in types]) if types != ["null"] else {"type": "null"}]
        if isinstance(reference := node.get("$ref"), str):
            target = _of_type(_pointed_at(root, reference), dict)
            goes_on = reference not in within and next(references) < MAX_INLINED
            parts.append(walk(target if goes_on else {"type": target.get("type")}, (*within, reference)))
        parts += [walk(part, below) for part in _of_type(node.get("allOf"), list)]
        parts.append(_either([walk(choice, below) for choice in _of_type(node.get("anyOf", node.get("oneOf")), list)]))
        return functools.reduce(_both, [*parts, plain])

    return walk(root, ("#",))


def plain_schema(schema: Schema) -> Schema:
    """An object with `properties`, no references or conditions, no union at the root, and `items` on each array."""
    plain = _inlined(schema)
    properties = plain.get("properties", {})
    choices = [choice.get("properties", {}) for choice in plain.pop("anyOf", ())]
    for name in dict.fromkeys(name for choice in choices for name in choice if name not in properties):
        properties[name] = _either([choice[name] for choice in choices if name in choice])
    kept: Schema = {key: plain[key] for key in ("required", "additionalProperties") if key in plain}
    return {"type": "object", "properties": properties, **kept}


def signature(schema: Schema) -> str:
    """The fields of a plain object schema, as `key: string, limit?: integer`."""

    def spelled(field: Schema) -> str:
        if "anyOf" in field:
            return " | ".join(map(spelled, field["anyOf"]))
        if "enum" in field:
            return " | ".join(map(json_text, field["enum"]))
        if field.get("type") == "array":
            item = spelled(field.get("items", {}))
            return f"({item})[]" if " | " in item else f"{item}[]"
        return f"{{{signature(field)}}}" if field.get("properties") else str(field.get("type", "any"))

    required, fields = schema.get("required", ()), schema.get("properties", {})
    return ", ".join(f"{name}{'?' * (name not in required)}: {spelled(field)}" for name, field in fields.items())


@functools.cache
def _lenient(dialect: Any) -> Any:
    """Patterns are JavaScript's, and a slow one would stall the process, so they are left to the server.

    So are the keywords under which a pattern that always matches would refuse good arguments.
    """
    from jsonschema.validators import extend

    ignored = dict.fromkeys(("pattern", "not", "if"), lambda *_: ())
    return extend(dialect, ignored | {"oneOf": dialect.VALIDATORS.get("anyOf")})  # type: ignore[no-untyped-call]


def _validator(schema: Schema) -> "Validator":
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    # An empty registry: the default one would fetch a `$ref` that is a URL.
    validator: Validator = _lenient(validator_for(schema, Draft202012Validator))(schema, registry=Registry())
    return validator


def foreign_parser(schema: Schema, plain: Schema) -> Callable[[Any], dict[str, Any]]:
    """A function that checks arguments against the server's own schema, or raises `Invalid` with the plain one."""
    validator = functools.cache(lambda: _validator(schema))

    def problem_with(arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return "The arguments must be a JSON object"
        try:
            error = next(validator().iter_errors(arguments), None)
        except Exception:  # The schema is broken or points elsewhere. The server can judge for itself.
            return ""
        if not error:
            return ""
        where, problem = ".".join(map(str, error.absolute_path)), shorten(error.message, 300)
        return f"{where}: {problem}" if where else problem

    def parse(arguments: Any) -> dict[str, Any]:
        given: dict[str, Any] = unwrap({} if arguments is None else arguments, plain)
        if (problem := problem_with(given)) and isinstance(given, dict):
            # Models write null for "not given".
            given = {name: value for name, value in given.items() if value is not None}
            problem = problem_with(given)
        if problem:
            fields = shorten(signature(plain), 1000) or "none"
            raise Invalid(f"{problem}. The fields are: {fields}.", code="invalid_arguments", schema=plain)
        return given

    return parse
