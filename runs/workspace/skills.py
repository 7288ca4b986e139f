"""Skills: folders with a `SKILL.md`, whose instructions a model loads when it needs them. All of this blocks."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness_site.config import MIB
from harness_site.errors import HarnessError
from harness_site.text import clean, shorten
from runs.toolkit import truncate
from runs.workspace import paths

PLACES = (".agents/skills", ".claude/skills", ".codex/skills", ".cursor/skills", ".github/skills")
MAX_FILE_BYTES = MIB
MAX_LISTED = 100

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


class Skill(NamedTuple):
    name: str
    description: str
    root: paths.Root
    file: Path


def skills_in(workspace: str) -> dict[str, Skill]:
    """By name. A workspace's skill hides the user's of the same name."""
    found: dict[str, Skill] = {}
    for base in filter(None, (workspace, os.path.expanduser("~"))):
        for place in PLACES:
            try:
                folders = sorted(os.listdir(f"{base}/{place}"))
            except OSError:
                continue
            for name in folders:
                folder = Path(base, place, name)
                # The user may link a skill in from anywhere. A workspace's links are the model's, and must stay in it.
                bound = paths.Root(Path(base if base == workspace else os.path.realpath(folder)))
                with suppress(HarnessError, OSError):
                    root = paths.Root(bound.resolve(str(folder)))
                    spellings = (each for each in os.listdir(root.path) if each.lower() == "skill.md")
                    file = bound.resolve(str(folder / min(spellings, default="SKILL.md")))
                    if status := paths.status_of(file):
                        title, description = _summary(file, status.st_mtime_ns, status.st_size)
                        title = title or clean(name)
                        found.setdefault(title, Skill(title, description, root, file))
    return found


def skill_list(workspace: str) -> str:
    """A line for each skill, with its name and description. Empty if there are none."""
    found = sorted(skills_in(workspace).items())
    lines = [f"- {name}: {skill.description}" for name, skill in found[:MAX_LISTED]]
    if others := [name for name, _ in found[MAX_LISTED:]]:
        lines.append(shorten(f"- And {len(others)} more: {', '.join(others)}", 4000))
    return "\n".join(lines)


def text_of(file: Path) -> str:
    text = truncate.decode(paths.read_bytes(file, max_bytes=MAX_FILE_BYTES))
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


@functools.lru_cache(maxsize=1024)
def _summary(file: Path, *_version: int) -> tuple[str, str]:
    """The name and description in the front matter. The first line of text stands in for a missing description."""
    import yaml

    text = text_of(file)
    fields = {}
    if front := _FRONT_MATTER.match(text):
        text = text[front.end() :]
        try:
            fields = dict(yaml.load(front[1][:10_000], yaml.BaseLoader))
        except (yaml.YAMLError, TypeError, ValueError, RecursionError):
            # "description: Use when: ..." is not YAML, and is common.
            fields = dict(re.findall(r"^(\w+): *(.*)", front[1], re.MULTILINE))

    def field(key: str) -> str:
        return clean(" ".join(value.split())) if isinstance(value := fields.get(key), str) else ""

    return field("name")[:64], shorten(field("description") or text.strip().partition("\n")[0].lstrip("# "), 400)
