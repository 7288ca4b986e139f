"""The files and folders of a workspace that a tool call names. All of this blocks."""

import itertools
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness_site.errors import HarnessError
from harness_site.text import json_decode
from runs.workspace.patch.parse import parse

MAX_WORDS = 100

_WORD = re.compile(r"""[^\s;&|<>()'"=:`$\0]+""")
_QUOTED = re.compile(r"""["']([^"'\n\0]+)["']""")


def in_command(workspace: Path, command: str) -> list[Path]:
    """Its words that are paths, read without a shell: `cd api && cat app.py` names api and api/app.py."""
    words = [*_WORD.findall(command)[:MAX_WORDS], *_QUOTED.findall(command)[:MAX_WORDS]]
    entered = [after for word, after in itertools.pairwise(words) if word == "cd"][:3]
    return _existing(workspace, (os.path.join(folder, word) for folder in ("", *entered) for word in words))


def in_call(workspace: Path, arguments: str) -> list[Path]:
    """By the arguments `path`, `patch` and `command`."""
    with suppress(HarnessError):
        match json_decode(arguments):
            case {"path": str(path)}:
                return _existing(workspace, [path])
            case {"patch": str(patch)}:
                return _existing(workspace, (file.move_to or file.path for file in parse(patch)))
            case {"command": str(command)}:
                return in_command(workspace, command)
    return []


def _existing(workspace: Path, names: Iterable[str]) -> list[Path]:
    given = (os.path.join(workspace, name) for name in dict.fromkeys(names))
    real = (Path(os.path.realpath(path)) for path in given if os.path.exists(path))
    return [path for path in real if path.is_relative_to(workspace)]
