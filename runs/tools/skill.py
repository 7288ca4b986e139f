"""`skill`."""

import asyncio
import itertools
import os
from typing import Annotated

from msgspec import Meta

from harness_site.auth.caller import Caller
from harness_site.errors import NotFound
from harness_site.text import shorten
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Call, Tier
from runs.workspace import overview, skills

MAX_FILES_NAMED = 50


class SkillArgs(Args):
    name: Annotated[str, Meta(description="Leave out to list the skills.")] = ""
    file: Annotated[str, Meta(description="Another file in the skill's folder, to read instead.")] = ""
    offset: Annotated[int, Meta(ge=0, description="How many characters to skip.")] = 0


@registry.tool(tier=Tier.SAFE, tags=("skills",), workspace=True, read_only=True, deferred=True)
async def skill(call: Call, args: SkillArgs) -> str:
    """Load a skill: the project's or the user's instructions for one kind of task."""
    return await asyncio.to_thread(_skill, call.caller, args)


def _skill(caller: Caller, args: SkillArgs) -> str:
    project = overview.project_folders(caller.workspace) if caller.workspace else []
    if not args.name:
        listed = skills.skill_list(caller.tenant, project)
        return listed or f"There are no skills. To add one, create {skills.PLACES[0]}/NAME/SKILL.md."
    known = skills.skills_in(caller.tenant, project)
    if not (found := known.get(args.name)):
        choices = shorten(", ".join(sorted(known)), 2000) or "none"
        raise NotFound(f"No skill is named {shorten(args.name, 100)!r}. The skills are: {choices}.")
    text = skills.text_of(found.root.resolve(args.file) if args.file else found.file)[args.offset :]
    page = truncate.head(text).text
    if len(page) < len(text):
        return f"{page}\n[There is more. Continue with offset={args.offset + len(page)}.]"
    if args.file:
        return page or "[The file is empty.]"
    files = (os.path.join(folder, name) for folder, _, names in os.walk(found.root.path) for name in names)
    named = (os.path.relpath(file, found.root.path) for file in itertools.islice(files, MAX_FILES_NAMED))
    if others := sorted(name for name in named if name != found.file.name and name.isprintable()):
        page += f"\n[Other files in {found.root.path}, which `file` reads: {', '.join(others)}]"
    return page or "[The skill is empty.]"
