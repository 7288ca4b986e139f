"""A repository's `.harness.toml`."""

import re
import tomllib
from pathlib import Path, PurePosixPath
from typing import Any

from harness_site.errors import Invalid, NotFound
from harness_site.text import shorten
from runs.shapes import Project
from runs.workspace import paths
from runs.workspace.sandbox.repository import repository_of

FILE_NAME = ".harness.toml"
MAX_FILE_BYTES = 64 * 1024

_EXAMPLES = {"setup": 'setup = "npm ci"', "check": 'check = "npm test"', "copy": 'copy = [".env.test"]'}


def project_top(folder: str) -> Path:
    """Where the file is looked for, and where its commands start. Blocks."""
    repository = repository_of(folder)
    return Path(repository.top if repository else folder)


def project_read(folder: str) -> Project:
    """The settings for a run in that folder. Empty if there is no file. Blocks."""
    top = project_top(folder)
    file = top / FILE_NAME
    try:
        data = paths.read_bytes(paths.Root(top).resolve(FILE_NAME), max_bytes=MAX_FILE_BYTES)
    except NotFound:
        return Project()
    try:
        text = data.decode("utf-8-sig")
        values = tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise _invalid(file, data.count(b"\n", 0, error.start) + 1, "this is not UTF-8. Save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).partition(" (at ")
        line = int(found[1]) if (found := re.match(r"line (\d+)", place)) else text.rstrip().count("\n") + 1
        advice = f". Text goes in straight quotes, such as {_EXAMPLES['check']}" * (problem == "Invalid value")
        raise _invalid(file, line, f"this is not valid TOML: {problem}{advice}") from None
    except RecursionError:
        raise _invalid(file, 1, "its values nest too deeply") from None
    for key, value in values.items():
        if problem := _problem_with(key, value):
            raise _invalid(file, _line_of(key, text), problem)
    return Project(values.get("setup", "").strip(), values.get("check", "").strip(), tuple(values.get("copy", ())))


def _invalid(file: Path, line: int, problem: str) -> Invalid:
    return Invalid(f"{file}, line {line}: {problem}.", code="invalid_project_file")


def _problem_with(key: str, value: Any) -> str:
    if key not in _EXAMPLES:
        return f"unknown key {shorten(key, 60)!r}. The keys are {', '.join(_EXAMPLES)}"
    if isinstance(value, str) and "\xa0" in value:
        return f"{key} has a no-break space, as text from a web page can. Type a space there"
    if key != "copy":
        is_command = isinstance(value, str) and "\0" not in value
        return "" if is_command else f"{key} must be a command in quotes, such as {_EXAMPLES[key]}"
    if not (isinstance(value, list) and all(isinstance(name, str) and "\0" not in name for name in value)):
        return f"copy must be a list of paths, such as {_EXAMPLES[key]}"
    for name in value:
        parts = PurePosixPath(name.lower()).parts
        if not parts or name.startswith(("/", "~/")) or {"..", ".git"} & set(parts):
            return f"copy takes paths inside the repository, from its top, and {shorten(name, 200)!r} is not one"
    return ""


def _line_of(key: str, text: str) -> int:
    """The parser keeps no positions, so this finds the shortest prefix of the file that has the key."""
    lines, start = text.split("\n"), 0
    for end in range(1, len(lines) + 1):
        try:
            if key in tomllib.loads("\n".join([*lines[start:end], ""])):
                break
        except tomllib.TOMLDecodeError:  # The value continues on the next line.
            continue
        start = end
    return start + 1
