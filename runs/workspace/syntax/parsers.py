"""Find the first syntax error of a file. This runs as a program of its own, and imports nothing of Harness.

It reads one JSON array `[path, old text, new text]` a line, and answers each with `[line, message]` or `null`.
"""

import ast
import functools
import importlib
import json
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import tree_sitter


class Problem(NamedTuple):
    line: int
    message: str


Check = Callable[[PurePath, str], Problem | None]

_NEWER_PYTHON = re.compile(
    r"""\s*(type \w+|(async )?def \w+\[|class \w+\[|except\*? [\w.]+,|lazy )"""
    r"""|.*(\b[rR]?[fFtT][rR]?["']|[\[{(]\*.* for )"""
)
_WITH_COMMENTS = re.compile(
    r"\.jsonc$|/\.(vscode|devcontainer|zed)/|/(\.?[\w.-]*rc|[jt]sconfig.*|\.?devcontainer|deno|appsettings.*|turbo|biome"
    r"|launchSettings|tslint|typedoc|api-extractor|language-configuration|nx|wrangler|pyrightconfig)\.json$"
)
_WITHOUT_COMMENTS = re.compile(r"(package|composer)(-lock)?\.json")
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_JSON_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_TYPESCRIPT_WORKAROUNDS = (
    ("&", "|"),  # In JSX the grammars accept & only as the start of an entity.
    (r"(?m)([<,] *|^ *(?!in [A-Z]))(?:in out|in|out) (?=[A-Z])", r"\1"),
    (r"""\bimport\(["'][^"'\n]*["']\)""", "imported"),
    (r"\b(export|import) (?:type|defer) \*", r"\1 *"),
    (r"\bexport default function\s?(?=[(<])", "export default function f"),
    (r"""(["']) with ?\{[^{}\n]*\}""", r"\1"),
    (r"(?<=\w)<[^`;()\n]{1,200}>`", "`"),
    (r"(?<!declare )\bglobal \{", "namespace g {"),
    (r"\b(abstract|using)(?= ?[=,.;)])", "name"),
)
_WORKAROUNDS = {
    "javascript": _TYPESCRIPT_WORKAROUNDS,
    "typescript": _TYPESCRIPT_WORKAROUNDS,
    "python": (
        (r"(?m)^( *)lazy (?=import|from)", r"\1"),
        (r"(?m)^( *(?:async def|def|class|type) \w+)\[.*?=.*?\]", r"\1"),
    ),
    "rust": (
        (r"\bunsafe (?=extern\b[^;(]*\{)|\bsafe (?=fn|static)", ""),
        (r"#\[cfg\([^\]\n]*\]", ""),
        (r"\bstr!", "m!"),
        ("~", "!"),
    ),
    "java": (
        (r"\bimport module ", "import "),
        (r"@\w+ (?=\.\.\.)", ""),
        (r"\b(instanceof|case) (?:\w+\.)+(?=\w+\()", r"\1 "),
    ),
    "go": ((r"\bnew\((?![\[*]|map\b|chan\b|struct\b|func\b|interface\b)", "f("),),
}
"""By grammar: valid code that it cannot parse, and a replacement of the same shape that it can."""
_C_NOT_CODE = re.compile(
    r"""R"(\w*)\(.*?\)\1"|"(?:[^"\\\n]|\\.)*+"|(?<!\d)'(?:[^'\\\n]|\\.){1,8}'|//[^\n]*|/\*.*?\*/"""
    r"|^[ \t]*#[ \t]*if 0\b.*?^[ \t]*#[ \t]*e[^\n]*|^[ \t]*#(?:/\*.*?\*/|\\\n|[^\n])*+",
    re.DOTALL | re.MULTILINE,
)
_TEMPLATE = re.compile(r"\{%[-+]?\s*\w|<%[=-]?\s|<%=|(?<![$=])\{\{[-~]?\s*[.\w$#/>][^{}\n]*\}\}")
_PLACEHOLDER = re.compile(r"""(?<![\w"'`])(\$\{\w+[^}]*\}|@\w+@)(?!["'`])""")


def _python(path: PurePath, text: str) -> Problem | None:
    """The interpreter is exact, and knows only its own version. The grammar knows newer ones, and is lenient."""
    try:
        ast.parse(text)
    except SyntaxError as error:
        problem, lines = Problem(error.lineno or 1, error.msg), text.split("\n")
        may_be_newer = _NEWER_PYTHON.match(lines[min(problem.line, len(lines)) - 1]) or "f-string" in error.msg
        if isinstance(error, IndentationError) or not may_be_newer:
            return problem
        if found := _by_grammar(("python",), path, text):
            return problem if abs(found.line - problem.line) <= 1 else found
    return None


def _json(path: PurePath, text: str) -> Problem | None:
    def without(pattern: re.Pattern[str], text: str) -> str:
        return pattern.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)

    if not _WITHOUT_COMMENTS.fullmatch(path.name):
        bare = without(_JSON_COMMENT, text)
        if bare != text or _WITH_COMMENTS.search(str(path)):
            text = without(_TRAILING_COMMA, bare)
    try:
        json.loads(text if text.strip() else "0")
    except json.JSONDecodeError as error:
        is_json_lines = error.msg == "Extra data" and re.fullmatch(r"(\{.*\}\n+)+", f"{text}\n")
        return None if is_json_lines else Problem(error.lineno, error.msg.removesuffix(" at"))
    return None


def _yaml(_path: PurePath, text: str) -> Problem | None:
    import yaml

    try:
        # Only parsed, so that a tag such as !Ref needs no meaning.
        for _ in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            pass
    except yaml.MarkedYAMLError as error:
        start = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        return Problem(error.problem_mark.line + 1 if error.problem_mark else 1, f"{error.problem}{start}")
    return None


def _toml(_path: PurePath, text: str) -> Problem | None:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        import tomlkit

        try:
            tomlkit.parse(text)  # It also knows TOML 1.1.
        except tomlkit.exceptions.TOMLKitError:
            message, _, place = str(error).rpartition(" (at ")
            line = re.match(r"line (\d+)", place)
            return Problem(int(line[1]) if line else text.rstrip().count("\n") + 1, message)
    return None


@functools.cache
def _parser(grammar: str) -> "tree_sitter.Parser":
    import tree_sitter

    package, _, dialect = grammar.partition(".")
    module = importlib.import_module(f"tree_sitter_{package}")
    return tree_sitter.Parser(tree_sitter.Language(getattr(module, f"language_{dialect}" if dialect else "language")()))


def _by_grammar(grammars: tuple[str, ...], _path: PurePath, text: str) -> Problem | None:
    """The first grammar's error, if none of them accepts the text."""
    if "@flow" in text[:2000] or text.startswith("<?xml"):  # Typed JavaScript, and Qt's translations in .ts files.
        return None
    for pattern, replacement in _WORKAROUNDS.get(grammars[0].partition(".")[0], ()):
        text = re.sub(pattern, replacement, text)
    data, problems = f"{text}\n".encode(), []
    for grammar in grammars:
        if not (node := _parser(grammar).parse(data).root_node).has_error:
            return None
        while inner := next((child for child in node.children if child.has_error), None):
            node = inner
        first, last = (data.count(b"\n", 0, end) + 1 for end in (node.start_byte, len(data[: node.end_byte].rstrip())))
        span = f"the code from here to line {last} does not parse" if last > first else "this does not parse"
        problems.append(Problem(first, f"missing {node.type}" if node.is_missing else span))
    return problems[0]


def _c(path: PurePath, text: str) -> Problem | None:
    """Macros can expand to anything, so the grammar wrongly rejects about half of all files. Brackets still pair."""
    code = _C_NOT_CODE.sub(lambda found: "0" * (found[0][0] in "R\"'") + "\n" * found[0].count("\n"), text)
    if problem := _unpaired(code):
        return None if re.search(r"(?m)^\s*#\s*el", text) else problem  # Each branch may open the same bracket.
    problem = _by_grammar(("c", "cpp") if path.suffix == ".c" else ("cpp", "c"), path, code)
    if not problem or problem.message != "missing ;":
        return None
    near = "\n".join(text.split("\n")[max(problem.line - 2, 0) : problem.line + 1])
    is_statement = re.match(
        r"\s+.*(=|\breturn\b|^\s+[a-z][\w.>:-]*\().*[^;{},\s]\s*$", code.split("\n")[problem.line - 1]
    )
    return problem if is_statement and not re.search(r"\b[A-Z_]{2}\w*\s*\(|\b__|#", near) else None


def _unpaired(code: str) -> Problem | None:
    opened: list[tuple[str, int]] = []
    for number, line in enumerate(code.split("\n"), 1):
        for bracket in re.findall(r"[][(){}]", line):
            if bracket in "([{":
                opened.append((bracket, number))
            elif not opened:
                return Problem(number, f"{bracket} closes nothing")
            elif opened[-1][0] + bracket not in ("()", "[]", "{}"):
                return Problem(number, f"{bracket} does not close the {opened[-1][0]} of line {opened[-1][1]}")
            else:
                opened.pop()
    return Problem(opened[-1][1], f"{opened[-1][0]} is never closed") if opened else None


def _shell(_path: PurePath, text: str) -> Problem | None:
    """With -n, bash only parses."""
    if not (bash := shutil.which("bash")) or not re.match(r"(?!#!)|#!.*\b(ba|da)?sh\b", text):
        return None
    done = subprocess.run([bash, "-O", "extglob", "-n"], input=text.encode(), capture_output=True, env={}, timeout=5)
    found = re.search(r"line (\d+): (?!warning)(?:syntax error:? )?(.*)", done.stderr.decode(errors="replace"))
    return Problem(int(found[1]), found[2]) if done.returncode and found else None


def _grammars(*names: str) -> Check:
    return functools.partial(_by_grammar, names)


_BY_SUFFIXES: dict[str, Check] = {
    "py pyi": _python,
    "json jsonc": _json,
    "yaml yml": _yaml,
    "toml": _toml,
    "js mjs cjs jsx": _grammars("javascript", "typescript.tsx"),
    "ts mts cts": _grammars("typescript.typescript"),
    "tsx": _grammars("typescript.tsx"),
    "go": _grammars("go"),
    "rs": _grammars("rust"),
    "java": _grammars("java"),
    "cs": _grammars("c_sharp"),
    "rb": _grammars("ruby"),
    "php": _grammars("php.php"),
    "sh bash": _shell,
    "c h cc cpp cxx hh hpp": _c,
}
CHECKS = {f".{suffix}": check for suffixes, check in _BY_SUFFIXES.items() for suffix in suffixes.split()}


def new_problem(path: PurePath, old: str, new: str) -> Problem | None:
    """None for a file that was broken before, and where the change has made it a template."""
    check = CHECKS[path.suffix.lower()]
    if not (problem := check(path, new)) or check(path, old):
        return None
    lines = new.split("\n")
    added = "\n".join(set(lines) - set(old.split("\n")))
    at_problem = "\n".join(lines[max(problem.line - 2, 0) : problem.line + 1])
    is_data = check in (_json, _yaml, _toml)
    if _TEMPLATE.search(added if is_data else at_problem) or (is_data and _PLACEHOLDER.search(at_problem)):
        return None
    return problem


if __name__ == "__main__":
    for request in sys.stdin:
        name, *texts = json.loads(request)
        print(json.dumps(new_problem(PurePath(name), *texts)), flush=True)
