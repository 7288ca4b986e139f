"""Try each toolchain that is on PATH in the sandbox, and compare it with this shell."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

from harness_site.auth.caller import Caller
from harness_site.text import clean, shorten
from harness_site.writable import is_trusted
from mcp_gateway.doctor.finding import Finding
from mcp_gateway.hosts.saved import search_path
from runs.workspace import sandbox

SECONDS = 30
_SYSTEM_FOLDERS = ("/usr/bin", "/bin")
_PROGRAMS = "python3 pip uv poetry node npm pnpm yarn bun cargo go java mvn cmake cc ruby dotnet"
_ARGUMENTS = {"go": "version", "java": "-version"}


async def toolchain_findings(caller: Caller) -> list[Finding]:
    found = {name: path for name in _PROGRAMS.split() if (path := shutil.which(name))}
    # Corepack's programs would first download a package manager.
    found = {name: path for name, path in found.items() if "corepack" not in os.path.realpath(path)}
    problems = await asyncio.gather(*(_problem(caller, name, path) for name, path in found.items()))
    findings = [Finding("warn", name, problem) for name, problem in zip(found, problems, strict=True) if problem]
    if working := [name for name, problem in zip(found, problems, strict=True) if not problem]:
        findings.insert(0, Finding("ok", "toolchains", f"These start in the sandbox: {', '.join(working)}."))
    return findings


def finds_same_toolchains(path: str) -> bool:
    """Whether that PATH leads to the programs that this shell has."""
    theirs, ours = ([shutil.which(name, path=each) for name in _PROGRAMS.split()] for each in (path, search_path()))
    return theirs == ours


async def _problem(caller: Caller, name: str, path: str) -> str:
    command = [name, _ARGUMENTS.get(name, "--version")]
    inside = await sandbox.run(caller, command, timeout_seconds=SECONDS)
    if inside.ok and os.path.dirname(path) in _SYSTEM_FOLDERS:  # No version manager chooses these.
        return ""
    if not is_trusted(os.path.dirname(path)):  # A run may have written it, so it is not started outside.
        return "" if inside.ok else f"{path} fails in the sandbox: {shorten(inside.error, 200)}"
    outside = await asyncio.to_thread(_in_this_shell, command)
    if outside is None:
        return "" if inside.ok else f"{path} fails, and not only in the sandbox: {shorten(inside.error, 200)}"
    fix = "In the admin, give the workspace the folder that it needs as a read path, or the variable."
    if not inside.ok:
        return f"{path} works in this shell, and fails in the sandbox: {shorten(inside.error, 200)} {fix}"
    if (version := _version(inside.stdout or inside.stderr)) != outside:
        return f'{path} is "{outside}" in this shell, and "{version}" in the sandbox. {fix}'
    return ""


def _in_this_shell(command: list[str]) -> str | None:
    """From the home folder, where no project chooses a version."""
    try:
        done = subprocess.run(
            command, cwd=Path.home(), stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return _version(done.stdout or done.stderr)


def _version(output: bytes) -> str:
    """Without the program's own path, which in the sandbox can lead through another home."""
    lines = [line for line in output.decode(errors="replace").splitlines() if not line.startswith("Picked up ")]
    return clean(" ".join(word for word in (lines or [""])[0].split() if "/" not in word))
