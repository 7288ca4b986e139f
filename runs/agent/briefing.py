"""Describe the workspace to the model, without changing the prefix of its requests.

Providers cache that prefix, and some accept a model's thinking only after the same prefix. So a conversation's first
description is stored, and later differences are added to the history as notes.
"""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from conversations.messages import Turn
from harness_site.db import db
from runs.agent import prompt
from runs.agent.session import RunSession
from runs.models import Briefing, Run
from runs.services import questions
from runs.toolkit import registry
from runs.toolkit.tool import Tool
from runs.workspace import mentions
from runs.workspace.instructions import Instructions
from runs.workspace.overview import INSTALLED, project_folders
from runs.workspace.seen import Seen

UPDATE = "[From Harness: this replaces the section of the same name.]\n"
NOTHING = "None."
NESTED = "[From Harness: instructions for a folder in which you work. Follow them there.]\n"


class Briefer:
    def __init__(self, session: RunSession, sections: dict[str, str], *, is_current: bool) -> None:
        self._session = session
        self._sections = sections
        self._is_current = is_current
        session.state(_Opened).briefer = self
        parts = (f"# {heading}\n{sections[heading]}" for heading in prompt.HEADINGS if sections.get(heading))
        self.system = "\n\n".join(filter(None, [prompt.GUIDE, *parts, session.run.request.system_prompt]))

    @classmethod
    async def open(cls, session: RunSession) -> "Briefer":
        run = session.run
        is_new_conversation = session.is_first_owner and run.conversation_id == run.id and not run.steps
        sections, seen = (None, {}) if is_new_conversation else await db(_load, run)
        session.state(Seen).versions = run.progress.seen = seen
        if seen:
            session.journal.changed("progress")
        if sections is not None:
            return cls(session, sections, is_current=bool(run.steps) and session.history[0].role != "summary")
        sections = await prompt.sections_read(run, with_files=True)
        briefing = Briefing(conversation_id=run.conversation_id, sections=sections)
        session.journal.write(partial(briefing.save, force_insert=True))
        return cls(session, sections, is_current=True)

    async def tools(self) -> Mapping[str, Tool]:
        """The run's tools, as the model is shown them."""
        tools, built_in = await registry.catalog(self._session.run.caller), registry.built_in()
        for name in _unusable(self._session.run):
            tools.pop(name, None)
        for name, tool in tools.items():
            if built_in.get((tool.app, tool.name)) is tool and not tool.deferred:
                tools[name] = prompt.tool_shortened(tool)
        if "skill" in tools and self._sections.get(prompt.SKILLS):
            tools["skill"] = replace(prompt.tool_shortened(tools["skill"]), deferred=False)
        return tools

    async def update(self, *, anew: bool = False) -> None:
        """Before each request, add the notes that the model lacks."""
        if anew or not self._is_current:
            self._is_current = True
            await self._tell_differences()
        if nested := await self._nested():
            self._note(NESTED + "\n\n".join(nested))

    async def _tell_differences(self) -> None:
        run, told = self._session.run, dict(self._sections)
        for note in self._notes():
            if note.startswith(UPDATE):
                heading, _, text = note.removeprefix(f"{UPDATE}# ").partition("\n")
                told[heading] = text
        # The model tracks file changes itself, so it needs a new overview only when the workspace has moved.
        has_moved = f" {run.caller.workspace}\n" not in f"{told[prompt.ENVIRONMENT]}\n"
        for heading, text in (await prompt.sections_read(run, with_files=has_moved)).items():
            if (text or NOTHING) != (told.get(heading) or NOTHING):
                self._note(f"{UPDATE}# {heading}\n{text or NOTHING}")

    async def _nested(self) -> list[str]:
        """The instructions of the folders that the latest calls named, unless the history has them."""
        session, problems = self._session, list[str]()
        calls = next((turn.tool_calls for turn in reversed(session.history) if turn.role == "assistant"), ())
        if not calls:
            return []
        workspace = Path(session.run.caller.workspace)

        def read() -> list[str]:
            named = (path for call in calls for path in mentions.in_call(workspace, call.arguments))
            if not (folders := _folders_to(workspace, named)):
                return []
            found = Instructions(self._top, workspace)
            for folder in folders:
                found.add_folder(folder)
            texts = found.texts()
            problems.extend(found.problems)
            return texts

        if not (texts := await asyncio.to_thread(read)) and not problems:
            return []
        told = [self.system, *self._notes()]
        texts = await prompt.texts_masked(session.run.caller, texts, problems)
        return [text for text in texts if not any(text in each for each in told)]

    @cached_property
    def _top(self) -> Path:
        return project_folders(self._session.run.caller.workspace)[0]

    def _notes(self) -> list[str]:
        return [turn.content for turn in self._session.history if turn.is_briefing]

    def _note(self, text: str) -> None:
        self._session.add(Turn(role="note", content=text, is_briefing=True, step=self._session.run.steps))


def _unusable(run: Run) -> list[str]:
    """Tools whose calls would always be refused in this run."""
    cannot_ask, is_offline = run.caller.unattended or run.parent_id, run.caller.permissions.network == "deny"
    return [questions.TOOL_NAME] * bool(cannot_ask) + ["fetch"] * is_offline


class _Opened:
    briefer: Briefer


async def briefing_renew(session: RunSession) -> None:
    """Call it after a summary, which also replaces the notes."""
    await session.state(_Opened).briefer.update(anew=True)


def _load(run: Run) -> tuple[dict[str, str] | None, dict[str, str]]:
    """The conversation's stored sections, and the versions of files that its model has seen so far."""
    sections = Briefing.objects.filter(pk=run.conversation_id).values_list("sections", flat=True).first()
    progress = run.progress
    if progress.follows and not progress.seen:  # Read only now: this run may have been queued during the previous run.
        progress = Run.objects.filter(id=progress.follows).values_list("progress", flat=True).first() or progress
    return sections, progress.seen


def _folders_to(workspace: Path, named: Iterable[Path]) -> list[Path]:
    """From the top down. Instruction files inside dependencies do not apply to this project."""
    inside = (path.relative_to(workspace) for path in named)
    folders = {folder for path in inside for folder in (path, *path.parents) if INSTALLED.isdisjoint(folder.parts)}
    return [workspace / folder for folder in sorted(folders) if folder.parts]
