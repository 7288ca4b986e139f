"""The files that a call names as its targets. Without a listener, only changes to these are certainly the run's."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import msgspec

_WRITE_ALL = {"rm", "rmdir", "mv", "touch", "tee", "mkdir", "chmod", "truncate", "unlink", "git rm", "git mv"}
_WRITE_LAST = {"cp", "ln", "install"}
_WRITE_WITH_OPTION = {"sed": re.compile(r"-\w*i|--in-place"), "perl": re.compile(r"-\w*i")}
_KEYWORDS = {"{", "}", "!", "do", "then", "else", "if", "elif", "while", "until", "time", "command", "exec"}
_HERE_DOCUMENT = re.compile(r"(<<-?\s*['\"\\]?(\w+)['\"]?[^\n]*\n).*?^\t*\2$", re.DOTALL | re.MULTILINE)
_EXPANSION = re.compile(r"\$\([^()]*\)|\$\{[^{}]*\}|\$\w+|`[^`]*`")
_QUOTED_OR_SKIPPED = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*"|\\.)|(?<!\S)(?:#[^\n]*|\[\[ .*? \]\]|\(\(.*?\)\))""")
_OPERATORS = "();<>|&\n"
_UNKNOWN = "\0"


@dataclass
class Named:
    """Absolute paths, which may hold wildcards."""

    files: set[str] = field(default_factory=set)
    trees: set[str] = field(default_factory=set)
    """Folders, including everything in them."""
    runs_git: bool = False

    @classmethod
    def joined(cls, parts: list["Named"]) -> "Named":
        files, trees = (set().union(*each) for each in zip(*((part.files, part.trees) for part in parts), strict=True))
        return cls(files, trees, any(part.runs_git for part in parts))

    def has(self, path: str) -> bool:
        parts = path.split("/")
        return any(_matches(each, parts) for each in self.files) or any(
            _matches(each, parts[: each.count("/") + 1]) for each in self.trees
        )


def _matches(pattern: str, parts: list[str]) -> bool:
    wanted = pattern.split("/")
    return len(wanted) == len(parts) and all(a == b or fnmatchcase(a, b) for a, b in zip(parts, wanted, strict=True))


def in_arguments(workspace: str, arguments: Any) -> Named:
    """For another server's tool: each string argument that is a path."""

    def strings(value: Any) -> Iterator[str]:
        if isinstance(value, str) and len(value) < 4096:
            yield value
        elif isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                yield from strings(each)

    return Named({os.path.normpath(os.path.join(workspace, each)) for each in strings(msgspec.to_builtins(arguments))})


def in_command(workspace: str, command: str) -> Named:
    """The targets of its redirections, and of the usual programs that change files."""
    named, folder = Named(), workspace

    def add(found: set[str], names: list[str]) -> None:
        for name in names:
            # A name that is only a variable could be any file.
            if os.path.basename(name.rstrip("/")).strip(_UNKNOWN) and not name.startswith(_UNKNOWN):
                path = os.path.normpath(os.path.join(folder, name))
                if path != workspace:
                    found.add(path.replace(_UNKNOWN, "*"))

    for words, targets in _simple_commands(command):
        add(named.files, targets)
        while words and (words[0] in _KEYWORDS or "=" in words[0]):
            del words[0]
        program = os.path.basename(words[0]) if words else ""
        named.runs_git |= program in ("git", "gh")
        if program == "git":
            program = " ".join(["git", *words[1:2]])
        operands = [word for word in words[1 + program.count(" ") :] if not word.startswith("-")]
        if program == "cd":
            folder = os.path.normpath(os.path.join(folder, operands[0] if operands else "/"))
        elif program in ("mv", "git mv", *_WRITE_LAST) and operands:
            *sources, target = operands
            add(named.trees, sources * (program in _WRITE_ALL))
            is_into = target.endswith("/") or os.path.isdir(os.path.join(folder, target))
            add(
                named.trees,
                [f"{target}/{os.path.basename(each.rstrip('/'))}" for each in sources] if is_into else [target],
            )
        elif program in _WRITE_ALL:
            add(named.trees if program.endswith("rm") else named.files, operands)
        elif program in _WRITE_WITH_OPTION and any(map(_WRITE_WITH_OPTION[program].match, words)):
            add(named.files, operands)
    return named


def _simple_commands(command: str) -> Iterator[tuple[list[str], list[str]]]:
    """The words of each simple command, and the files that it redirects to."""
    text = _HERE_DOCUMENT.sub(r"\1", command).replace("\\\n", "")
    # Remove comments, comparisons and quoted operators. `shlex` would return a quoted operator as a real one.
    text = _QUOTED_OR_SKIPPED.sub(lambda found: found[0] * bool((found[1] or "").strip(_OPERATORS + "'\"\\")), text)
    text = _EXPANSION.sub(_UNKNOWN, text)
    tokens = shlex.shlex(text, posix=True, punctuation_chars=_OPERATORS)
    tokens.whitespace, tokens.whitespace_split, tokens.commenters = " \t\r", True, ""
    words, targets, operator = list[str](), list[str](), ""
    try:
        for token in tokens:
            if token and not token.strip(_OPERATORS):
                if token.strip("<>") != token and not token.strip("<>&|"):
                    operator = token
                    if words and words[-1] in ("1", "2"):
                        words.pop()
                else:
                    yield words, targets
                    words, targets = [], []
            elif operator:
                targets += [token] * (">" in operator and not operator.endswith("&"))
                operator = ""
            else:
                words.append(token)
    except ValueError:  # A quote that is not closed.
        return
    yield words, targets
