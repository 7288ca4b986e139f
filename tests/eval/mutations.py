"""The ways to turn a working package into a task. Each yields its candidates in an order that the seed decides."""

import re
from dataclasses import dataclass, field
from itertools import combinations

import tree_sitter_javascript
import tree_sitter_python
from tree_sitter import Language, Node, Parser

_GRAMMARS = {".py": tree_sitter_python, ".js": tree_sitter_javascript}
_FUNCTIONS = {"function_definition", "function_declaration", "function_expression"}
_OPERATIONS = {"comparison_operator", "boolean_operator", "binary_operator", "binary_expression"}
_PAIRS = ("< <=", "> >=", "== !=", "=== !==", "+ -", "and or", "&& ||", "True False", "true false", "0 1")
_SWAPS = {old.encode(): new.encode() for pair in _PAIRS for old, new in (pair.split(), pair.split()[::-1])}
_LITERALS = {"true", "false", "integer", "number"}
_REMOVED_LINES = range(3, 31)


@dataclass
class Mutation:
    changed: dict
    """The new bytes of each path."""
    request: str
    """What the agent is asked to do."""
    examples: int = 0
    """How many of the failing tests the task may quote."""
    removed: list = field(default_factory=list)
    """Code that must be nowhere in the workspace."""
    old_name: str = ""
    """A name that a solution no longer has."""


@dataclass
class Function:
    path: str
    name: str
    node: Node
    statements: list
    """Of its body, without a docstring."""
    is_documented: bool


def _walk(node):
    yield node
    for child in node.children:
        yield from _walk(child)


def _nodes(package, data):
    return _walk(Parser(Language(_GRAMMARS[package.suffix].language())).parse(data).root_node)


def _functions(package, files):
    for path in sorted(filter(package.is_source, files)):
        for node in _nodes(package, files[path]):
            if node.type not in _FUNCTIONS:
                continue
            name = node.child_by_field_name("name")
            if not name and node.parent.type in ("variable_declarator", "assignment_expression"):
                name = node.parent.children[0]
            statements = node.child_by_field_name("body").named_children
            if name and statements:
                is_documented = [each.type for each in statements[0].children] == ["string"]
                yield Function(path, name.text.decode(), node, statements[is_documented:], is_documented)


def _shuffled(random, items):
    items = list(items)
    random.shuffle(items)
    return items


def _replace(data, start, end, new):
    return data[:start] + new + data[end:]


def bug(package, files, random):
    """One operator or constant in a function becomes its neighbour or its opposite."""
    places = {
        (function.path, node.start_byte): (function, node)
        for function in _functions(package, files)
        for node in _walk(function.node.child_by_field_name("body"))
        if node.text in _SWAPS and (node.type in _LITERALS or node.parent.type in _OPERATIONS)
    }
    for function, node in _shuffled(random, places.values()):
        changed = _replace(files[function.path], node.start_byte, node.end_byte, _SWAPS[node.text])
        request = "A recent change introduced a bug. Find its cause and fix it."
        yield Mutation({function.path: changed}, request, examples=1, removed=[function.node.text])


def _removable(package, files):
    for function in _functions(package, files):
        if not function.statements or (package.is_python and not function.is_documented):
            continue
        lines = function.statements[-1].end_point.row - function.statements[0].start_point.row + 1
        # Nothing would tell the agent the words of an error that a test expects.
        raises = any(node.type in ("raise_statement", "throw_statement") for node in _walk(function.node))
        if lines in _REMOVED_LINES and not raises:
            yield function


def _remove(package, files, functions):
    stub = b"raise NotImplementedError" if package.is_python else b"throw new Error('Not implemented');"
    spans = {each.path: (each.statements[0].start_byte, each.statements[-1].end_byte) for each in functions}
    names = " and ".join(f"`{each.name}` in {each.path}" for each in functions)
    return Mutation(
        {path: _replace(files[path], start, end, stub) for path, (start, end) in spans.items()},
        f"Implement {names}, as the documentation and the callers expect.",
        examples=4,
        removed=[files[path][start:end] for path, (start, end) in spans.items()],
    )


def function(package, files, random):
    """A function loses its body, and keeps its signature and docstring."""
    for each in _shuffled(random, _removable(package, files)):
        yield _remove(package, files, [each])


def pair(package, files, random):
    """So do two functions in different files."""
    for first, second in _shuffled(random, combinations(_removable(package, files), 2)):
        if first.path != second.path:
            yield _remove(package, files, [first, second])


def rename(package, files, random):
    """A function that several source files name gets another name everywhere. The task is to give it the real one."""
    names = {each.name for each in _functions(package, files) if re.fullmatch(r"[a-z]\w{3,}", each.name)}
    for name in _shuffled(random, sorted(names)):
        old_name = f"do_{name}" if package.is_python else f"do{name[0].upper()}{name[1:]}"
        renamed = {path: _renamed(package, path, data, name, old_name) for path, data in files.items()}
        changed = {path: data for path, data in renamed.items() if data != files[path]}
        if sum(map(package.is_source, changed)) > 1 and any(map(package.is_test, changed)):
            request = f"Rename `{old_name}` to `{name}` wherever it is defined, exported or used. Leave no alias."
            yield Mutation(changed, request, old_name=old_name)


def _renamed(package, path, data, name, new_name):
    old, new = name.encode(), new_name.encode()
    if path.endswith(package.suffix) and old in data:
        for node in reversed(list(_nodes(package, data))):
            if node.text == old and not node.children:  # An identifier, or a whole string as in `__all__`.
                data = _replace(data, node.start_byte, node.end_byte, new)
    return re.sub(rb"\b%s(?=\()" % old, new, data)  # A call in a docstring or a manual.


KINDS = {each.__name__: each for each in (bug, function, pair, rename)}
