"""The files in which people instruct agents: AGENTS.md, CLAUDE.md, and what they import. All of this blocks."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness_site.config import config
from harness_site.errors import Forbidden, HarnessError
from harness_site.text import clean
from runs.toolkit import truncate
from runs.workspace import paths, textfile

NAMES = ("agents.md", "agents.override.md", "claude.md", ".claude/claude.md", "claude.local.md")
"""In any letter case."""
PERSONAL_NAMES = ("agents.override.md", "claude.local.md")
"""These are not committed, so a clone lacks them."""
USERS_FILES = ("~/.agents/AGENTS.md", "~/.codex/AGENTS.md", "~/.claude/CLAUDE.md")
MAX_FILE_BYTES = 32 * 1024
MAX_BYTES = 2 * MAX_FILE_BYTES
MAX_IMPORT_DEPTH = 5
MAX_FILES = 50

_CODE = re.compile(r"^[ \t]*(```|~~~).*?(?:^[ \t]*\1|\Z)|`[^`\n]*`", re.DOTALL | re.MULTILINE)
_IMPORT = re.compile(r"(?<![^\s(])@((?:\\ |[^\s()])+)")
_DOCUMENTS = (".md", ".markdown", ".txt")


class Document(NamedTuple):
    file: Path
    text: str
    root: paths.Root
    """The file's imports must be inside this root."""


class Instructions:
    """Gathers files from the most general to the most specific. Each text is taken once."""

    def __init__(self, top: Path, workspace: Path) -> None:
        self.problems: list[str] = []
        """Sentences for the run's notices."""
        self._top = top
        self._show = paths.Root(workspace).show
        self._documents: dict[Path, Document] = {}

    def add_users(self) -> None:
        for name in (config.home / "AGENTS.md", *USERS_FILES):
            # The user may link these in from anywhere.
            if os.path.isfile(file := Path(os.path.realpath(os.path.expanduser(name)))):
                self._add(file, paths.Root(file.parent, confined=False))

    def add_folder(self, folder: Path, names: Iterable[str] = NAMES, *, top: Path | None = None) -> None:
        root = paths.Root(top or self._top)
        present = _entries(folder)
        if ".claude" in present:
            present |= {f".claude/{name}": path for name, path in _entries(present[".claude"]).items()}
        if "agents.override.md" in present:
            present.pop("agents.md", None)
        for file in (present[name] for name in names if name in present):
            self._follow(file, root, 0)

    def texts(self) -> list[str]:
        """Each file under its name. Where there is too much, the more specific files are the ones kept."""
        texts, room = [], MAX_BYTES
        for file, text, _ in reversed(self._documents.values()):
            kept = truncate.head(text, max_bytes=min(room, MAX_FILE_BYTES))
            room -= len(kept.text.encode())
            rest = ""
            if kept.omitted_bytes:
                rest = f"\n[This is only the start. Read the rest of {self._show(file)}.]"
                self.problems.append(f"{self._show(file)} is too long, so the model was given only a part of it.")
            texts.append(f'<instructions from="{self._show(file)}">\n\n{kept.text.strip()}{rest}\n</instructions>')
        return texts[::-1]

    def _follow(self, given: Path, root: paths.Root, depth: int) -> None:
        try:
            # Resolved like any path from the model: a link or an import must not put a private file into the prompt.
            file = root.resolve(str(given))
            if root.confined or file.suffix.lower() in _DOCUMENTS:
                self._add(file, root, depth)
        except Forbidden:
            self.problems.append(f"{self._show(given)} was not given to the model, since it is outside the project.")

    def _add(self, file: Path, root: paths.Root, depth: int = 0) -> None:
        if file in self._documents or len(self._documents) >= MAX_FILES:
            return
        try:
            with paths.opened(file) as opened:
                text = textfile.prose(opened.read(2 * MAX_FILE_BYTES), self._show(file))
        except HarnessError as error:
            self.problems.append(f"Instructions were not given to the model. {error.message}")
            return
        if "\ufffd" in text[: MAX_FILE_BYTES // 4]:
            self.problems.append(f"{self._show(file)} is not UTF-8, so some of its letters did not reach the model.")
        if not text.strip() or any(text.strip() == other.text.strip() for other in self._documents.values()):
            return
        self._documents[file] = Document(file, text, root)
        for imported in _imports(text, file.parent) if depth < MAX_IMPORT_DEPTH else ():
            self._follow(imported, root, depth + 1)


def _entries(folder: Path) -> dict[str, Path]:
    """The entries that may hold instructions, by lower-case name. The usual spelling is preferred."""
    with suppress(OSError):
        names = (name for name in os.listdir(folder) if name.lower() in (*NAMES, ".claude"))
        return {name.lower(): folder / name for name in sorted(names, reverse=True) if name == clean(name)}
    return {}


def _imports(text: str, folder: Path) -> Iterator[Path]:
    """`@docs/style.md`, outside code. A name that is not a file is skipped: it may be a user name or a package."""
    for name in _IMPORT.findall(_CODE.sub("", text)):
        name = name.replace("\\ ", " ").partition("#")[0].rstrip(".,;:!?")
        if os.path.isfile(file := folder / os.path.expanduser(name)):
            yield file
