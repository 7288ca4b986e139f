"""A check may pass only because of a package that the agent installed by hand and did not declare."""

import asyncio
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from conversations.models import Message
from harness_site.config import MIB
from harness_site.db import db
from harness_site.errors import HarnessError
from harness_site.text import json_decode, shorten
from runs.models import Run
from runs.notify.notices import notice_add
from runs.workspace import overview, paths
from runs.workspace.secrets import masked

MAX_ENTRIES = 20_000

_INSTALL = re.compile(r"\b(?:pip[\d.]* install|npm (?:install|i|add)) ([^;&|<>#)\n]*)")
_OPTION_WITH_VALUE = re.compile(
    r"(?<!\S)(-[rceiftpw]|--(requirement|constraint|editable|(extra-)?index-url|find-links|target|prefix|python|group"
    r"|workspace|registry|omit|include|(no|only)-binary|timeout|retries|trusted-host|cache(-dir)?|loglevel)) +\S+"
)
# A name, then perhaps extras or a version. Paths, URLs and archives do not match.
_PACKAGE = re.compile(r"""(?<!\S)["']?((?:@[\w.-]+/)?[A-Za-z][\w.-]*)(?<!\.whl)(?<!gz)(?=$|[\s"'\[=~!@])""")
_MANIFEST = re.compile(r"pyproject\.toml|setup\.(py|cfg)|tox\.ini|Pipfile|environment\.ya?ml|package\.json")
_REQUIREMENTS = re.compile(r"requirements[^/]*(/[^/]*)?\.(txt|in)$")
_INSTALLERS = {"pip", "setuptools", "wheel", "uv", "npm"}


async def undeclared_packages_note(run: Run) -> None:
    """Call it after a check has passed. It is based on the conversation's `pip install` and `npm install` commands."""
    if not (installed := await db(_installed_in, run.conversation_id)):
        return
    if names := await asyncio.to_thread(_undeclared, installed, run.caller.workspace):
        listed = shorten(await masked(run.caller, ", ".join(names)), 300)
        text = f"The agent installed {listed}, which the project does not declare. The check may fail without that."
        await notice_add(run.caller, text)


def _installed_in(conversation_id: str) -> set[str]:
    replies = Message.objects.filter(conversation_id=conversation_id, role="assistant")
    calls = (call for turn in replies.values_list("details", flat=True).iterator() for call in turn.tool_calls)
    names = set[str]()
    for call in calls:
        if call.name == "bash" and ("pip" in call.arguments or "npm" in call.arguments):
            with suppress(HarnessError, KeyError, TypeError):
                names.update(packages_in(json_decode(call.arguments)["command"]))
    return names - _INSTALLERS


def packages_in(command: str) -> Iterator[str]:
    for arguments in _INSTALL.findall(command.replace("\\\n", " ")):
        yield from _PACKAGE.findall(_OPTION_WITH_VALUE.sub("", arguments))


def _undeclared(names: Iterable[str], workspace: str) -> list[str]:
    declared = set[str]()
    for entry in itertools.islice(overview.walk(str(overview.project_folders(workspace)[0])), MAX_ENTRIES):
        if _MANIFEST.fullmatch(entry.name) or _REQUIREMENTS.search(entry.path):
            with suppress(HarnessError):
                text = paths.read_bytes(Path(entry.path), max_bytes=MIB).decode(errors="replace")
                declared.update(re.findall(r"[\w@/-]+", _normalized(text)))
    return sorted(name for name in names if _normalized(name) not in declared)


def _normalized(text: str) -> str:
    return re.sub(r"[-_.]+", "-", text.lower())
