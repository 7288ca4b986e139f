"""Files in the folders above a workspace. Many tools look there, and fail on one that exists and cannot be read."""

import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from runs.workspace.links import followed
from runs.workspace.sandbox import machine
from runs.workspace.sandbox.environment import for_sandbox, without_secrets
from runs.workspace.sandbox.machine import harness_files, is_under
from runs.workspace.sandbox.tool_settings import read_text

_PROJECT_FILES = """
    Cargo.toml rust-toolchain rust-toolchain.toml rustfmt.toml .rustfmt.toml go.mod go.work package.json tsconfig.json
    pnpm-workspace.yaml .prettierrc .browserslistrc .nvmrc .node-version pyproject.toml setup.cfg tox.ini pytest.ini
    ruff.toml .ruff.toml .python-version .ruby-version .tool-versions .editorconfig .gitignore .ignore .clang-format
"""
# These can hold logins. Each is listed with the tool that reads it there.
_SETTINGS = {
    **dict.fromkeys((".cargo/config.toml", ".cargo/config"), "cargo"),
    **dict.fromkeys((".npmrc", ".yarnrc", ".yarnrc.yml"), "yarn"),
    "uv.toml": "uv",
}
_SIGNS_OF_USE = {"cargo": "Cargo.toml", "yarn": "yarn.lock", "uv": "uv.lock"}


@dataclass(frozen=True)
class Above:
    readable: list[str] = field(default_factory=list)
    copies: dict[str, dict[str, str]] = field(default_factory=dict)
    """By tool, the text to read instead of each file that has a login or names a folder to write in."""

    def copies_for(self, workspace: str, command: str) -> dict[str, str]:
        """The copies for the tools that the command names or the project uses. This blocks."""
        used = (tool for tool in self.copies if tool in command or os.path.exists(f"{workspace}/{_SIGNS_OF_USE[tool]}"))
        return {path: text for tool in used for path, text in self.copies[tool].items()}


def above(workspace: str, hidden: frozenset[str]) -> Above:
    """This blocks."""
    found, own = Above(), harness_files()
    for folder in (str(each).rstrip("/") for each in Path(workspace).parents):
        if any(is_under(folder, path) for path in own):
            continue
        found.readable.extend(filter(None, (followed(f"{folder}/{name}") for name in _PROJECT_FILES.split())))
        for name, tool in _SETTINGS.items():
            if real := followed(path := f"{folder}/{name}"):
                if without_secrets(text := read_text(real)) == text:
                    found.readable.append(real)
                if (copy := for_sandbox(text)) != text:
                    found.copies.setdefault(tool, {})[path] = copy
    found.readable[:] = filter(os.path.isfile, found.readable)
    # Cargo's built-in git reads this one whatever the environment says.
    if (
        os.path.realpath(path := f"{machine.SYSTEM_SETTINGS}/gitconfig") in hidden
        and os.stat(path).st_mode & stat.S_IROTH
    ):
        found.copies.setdefault("cargo", {})[path] = without_secrets(read_text(path))
    return found
