"""Skills: folders with a `SKILL.md`, whose instructions a model loads when it needs them. All of this blocks."""

import functools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness_site.auth.caller import DEFAULT_TENANT
from harness_site.config import MIB
from harness_site.errors import HarnessError
from harness_site.text import clean, shorten
from runs.workspace import paths, textfile

PLACES = (".agents/skills", ".claude/skills", ".codex/skills", ".cursor/skills", ".github/skills")
MAX_FILE_BYTES = MIB
MAX_LISTED = 100

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


class Skill(NamedTuple):
    name: str
    description: str
    root: paths.Root
    file: Path


def skills_in(tenant: str, project: Sequence[Path], problems: list[str] | None = None) -> dict[str, Skill]:
    """The skills that a model may use, by name. Adds to `problems`.

    `project` is the folders from the repository's top to the workspace. A nearer skill hides one of the same name.
    """
    found: dict[str, Skill | None] = {}
    personal = [Path.home()] if tenant == DEFAULT_TENANT else []
    for base in (*reversed(project), *personal):
        for place in PLACES:
            try:
                folders = sorted(os.listdir(f"{base}/{place}"))
            except OSError:
                continue
            for name in folders:
                folder = Path(base, place, name)
                # The user may link a skill in from anywhere. The model can write a workspace's links, so they must stay
                # inside it.
                bound = paths.Root(project[0] if base in project else Path(os.path.realpath(folder)))
                with suppress(HarnessError, OSError):
                    root = paths.Root(bound.resolve(str(folder)))
                    spellings = (each for each in os.listdir(root.path) if each.lower() == "skill.md")
                    file = bound.resolve(str(folder / min(spellings, default="SKILL.md")))
                    if status := paths.status_of(file):
                        title, description, problem = _summary(file, status.st_ctime_ns, status.st_size)
                        title = title or clean(name)
                        found.setdefault(title, None if description is None else Skill(title, description, root, file))
                        if problem and problems is not None:
                            problems.append(f"The skill {title} was not offered to the model. {problem}")
    return {name: skill for name, skill in found.items() if skill}


def skill_list(tenant: str, project: Sequence[Path], problems: list[str] | None = None) -> str:
    """A line for each skill, with its name and description. Empty if there are none."""
    found = sorted(skills_in(tenant, project, problems).items())
    lines = [f"- {name}: {skill.description}" for name, skill in found[:MAX_LISTED]]
    if others := [name for name, _ in found[MAX_LISTED:]]:
        lines.append(shorten(f"- And {len(others)} more: {', '.join(others)}", 4000))
    return "\n".join(lines)


def text_of(file: Path) -> str:
    return textfile.prose(paths.read_bytes(file, max_bytes=MAX_FILE_BYTES), str(file))


@functools.lru_cache(maxsize=1024)
def _summary(file: Path, *_version: int) -> tuple[str, str | None, str]:
    """Its name; its description, or None if it is not for models; and why it cannot be read, if so."""
    import yaml

    try:
        text = text_of(file)
    except HarnessError as error:
        return "", None, error.message
    fields = {}
    if front := _FRONT_MATTER.match(text):
        text = text[front.end() :]
        try:
            pairs = yaml.load(front[1][:10_000], yaml.BaseLoader).items()
        except (yaml.YAMLError, AttributeError, RecursionError):
            # "description: Use when: ..." is not YAML, and is common.
            pairs = [(key, value.strip("\"' ")) for key, value in re.findall(r"(?m)^([\w-]+): *(.*)", front[1])]
        fields = {key.lower(): value for key, value in pairs}

    def field(key: str) -> str:
        return clean(" ".join(value.split())) if isinstance(value := fields.get(key), str) else ""

    description = shorten(field("description") or text.strip().partition("\n")[0].lstrip("# "), 400)
    is_manual_only = re.match(r"(true|yes|on|1)\b", field("disable-model-invocation"), re.IGNORECASE)
    return field("name")[:64], None if is_manual_only else description, ""
