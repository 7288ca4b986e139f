"""A JSON Schema, ours or another server's, with no references or conditions."""

import functools
import itertools
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from harness_site.text import json_text

Schema = dict[str, Any]

# A few references to references can expand to millions of nodes.
MAX_INLINED = 200
MAX_DEPTH = 24
# The keywords that every host and provider accepts.
_KEPT = {
    **dict.fromkeys(("description", "format", "pattern"), str),
    **dict.fromkeys(("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"), int | float),
    "enum": list,
    "default": str | int | float | list | dict,
}


def _of_type(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()


def _reference_target(root: Schema, reference: str) -> Any:
    """A part of this schema. A reference to another document allows any value, and is never fetched."""
    node: Any = root
    for part in unquote(reference).split("/")[1:]:
        named = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        node = _of_type(named, dict).get(part.replace("~1", "/").replace("~0", "~"))
    return node if reference.partition("/")[0] == "#" else {}


def _merged(first: Schema, second: Schema) -> Schema:
    merged = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | second["properties"]
    if "required" in first and "required" in second:
        merged["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    return merged


def union(choices: list[Schema], *, nullable: bool = False) -> Schema:
    choices = list({json_text(each): each for each in choices if nullable or each.get("type") != "null"}.values())
    if len(choices) > 1:
        return {"anyOf": choices}
    return choices[0] if choices else {}


def inlined(root: Schema, *, also: Collection[str] = (), nullable: bool = False) -> Schema:
    """`also` names more keywords to keep. Unless `nullable`, an optional value is just not required."""
    either = functools.partial(union, nullable=nullable)
    references = itertools.count()

    def walk(node: Any, within: tuple[str, ...]) -> Schema:
        """`within` has an item for each level above: the reference that led there, if one did."""
        if not isinstance(node, dict):
            return {}
        plain = {key: node[key] for key, kind in _KEPT.items() if isinstance(node.get(key), kind)}
        plain |= {key: node[key] for key in also if key in node}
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

        parts = [either([typed(name) for name in types]) if types != ["null"] else {"type": "null"}]
        if isinstance(reference := node.get("$ref"), str):
            target = _of_type(_reference_target(root, reference), dict)
            is_followed = reference not in within and next(references) < MAX_INLINED
            parts.append(walk(target if is_followed else {"type": target.get("type")}, (*within, reference)))
        parts += [walk(part, below) for part in _of_type(node.get("allOf"), list)]
        parts.append(either([walk(choice, below) for choice in _of_type(node.get("anyOf", node.get("oneOf")), list)]))
        return functools.reduce(_merged, [*parts, plain])

    return walk(root, ("#",))
