"""Change one key of a TOML text without changing any other statement.

Given a whole document, `tomlkit` moves split arrays of tables together, and drops the comments that follow a removed
table. So it is given one statement at a time.
"""

import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tomlkit

Key = tuple[str, ...]

KEY = re.compile(r"""[ \t]*(\[*)((?:"(?:[^"\\]|\\.)*"|'[^']*'|[\w. \t-])+)[=\]]""")
VALUE_END = re.compile(r"""[\]}]|"{3}|'{3}""")


class _Statement(NamedTuple):
    text: str
    table: Key
    key: Key
    """From the root. A header's is its table; a comment or a blank line has none."""

    def holds(self, path: Sequence[str]) -> bool:
        """Whether `path` is this statement's value, or lies in it."""
        return len(self.key) > len(self.table) and _is_under(path, self.key)


def _is_under(path: Sequence[str], parent: Sequence[str]) -> bool:
    return tuple(path[: len(parent)]) == tuple(parent)


def _is_whole(text: str) -> bool:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True


def _key(text: str) -> Key:
    names, tree = [], tomllib.loads(f"{text} = 0")
    while tree:
        name, tree = tree.popitem()
        names.append(name)
    return tuple(names)


def _statements(text: str) -> Iterator[_Statement]:
    """The parser finds each statement's end, so a header inside a multi-line string is not read as a header."""
    table: Key = ()
    lines: list[str] = []
    for line in re.findall(r".*\n|.+", text):
        lines.append(line)
        if (len(lines) == 1 or VALUE_END.search(line)) and _is_whole(statement := "".join(lines)):
            lines.clear()
            found = KEY.match(statement)
            if found and found[1]:
                table = _key(found[2])
                yield _Statement(statement, table, table)
            else:
                yield _Statement(statement, table, table + _key(found[2]) if found else ())


def _item(value: Any) -> Any:
    if not isinstance(value, dict):
        return tomlkit.item(value)
    table = tomlkit.inline_table()
    table.update({name: _item(each) for name, each in value.items()})
    return table


def _line(key: Sequence[str], value: Any, newline: str) -> str:
    return f"{'.'.join(key)} = {_item(value).as_string()}{newline}"


def _edited(statement: _Statement, path: Sequence[str], value: Any) -> str:
    """The statement with the value set. A value of None removes the key."""
    parent: Any = tomlkit.parse(statement.text)
    document = parent
    for name in path[len(statement.table) : -1]:
        parent = parent[name]
    if value is None:
        del parent[path[-1]]
    else:
        parent[path[-1]] = _item(value)
    return tomlkit.dumps(document)


def put(text: str, path: Sequence[str], value: Any, newline: str) -> str:
    """Set a key whose names need no quotes. If its table does not exist, one is added at the end."""
    statements = list(_statements(text))
    if any(each.holds(path) for each in statements):
        return "".join(_edited(each, path, value) if each.holds(path) else each.text for each in statements)
    table, values = (path, value) if isinstance(value, dict) else (path[:-1], {path[-1]: value})
    texts = [each.text for each in statements]
    for index, each in reversed(list(enumerate(statements))):
        if len(path) > 2 and _is_under(each.key, path[:-1]) and _is_under(path[:-1], each.table):
            texts[index] = _with_newline(each.text, newline) + _line(path[len(each.table) :], value, newline)
            return "".join(texts)
    lines = [_line([name], each, newline) for name, each in values.items()]
    return f"{text and _with_newline(text, newline) + newline}[{'.'.join(table)}]{newline}{''.join(lines)}"


def _with_newline(text: str, newline: str) -> str:
    return text if text.endswith("\n") else text + newline


def remove(text: str, path: Sequence[str]) -> str:
    """Remove a key or a table, with a blank line above each header. Comments on lines of their own stay."""
    kept: list[str] = []
    for each in _statements(text):
        if not _is_under(each.key, path):
            kept.append(_edited(each, path, None) if each.holds(path) else each.text)
        elif each.key == each.table and kept and kept[-1].isspace():
            kept.pop()
    return "".join(kept)
