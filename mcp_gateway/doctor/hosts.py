"""Check each installed host's entry, by launching it."""

import asyncio
import io
import os
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from django.apps import apps
from django.core.management import call_command
from django.utils import timezone

from harness_site import home
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import HarnessError
from mcp_gateway.doctor.finding import Finding
from mcp_gateway.doctor.toolchains import finds_same_toolchains
from mcp_gateway.hosts import wsl
from mcp_gateway.hosts.entry import NAME, Entry, entry_inside_wsl, is_foreign
from mcp_gateway.hosts.files import is_switched_off, servers_read
from mcp_gateway.hosts.saved import model_settings_unsaved, settings_saved, toolchain_settings_unsaved
from mcp_gateway.hosts.table import HOSTS, Host, Machine
from runs.models import Leased, Schedule


def _has_unfinished_work() -> bool:
    leased = [kind for kind in apps.get_models() if issubclass(kind, Leased)]
    unfinished = any(kind._default_manager.filter(due_at__isnull=False).exists() for kind in leased)
    return unfinished or Schedule.objects.filter(next_at__lte=timezone.now()).exists()


class HostChecks:
    def __init__(self) -> None:
        self.probes: dict[bytes, asyncio.Task[int]] = {}
        """Most hosts have the same entry, which is launched once."""
        self.may_start = False

    async def check(self) -> list[Finding]:
        was_running = home.daemon_running()
        # A daemon would resume that work, and be stopped in the middle of it.
        self.may_start = bool(was_running) or not await db(_has_unfinished_work)
        machines, found = [Machine()], []
        try:
            machines += filter(None, [await asyncio.to_thread(wsl.windows)])
        except HarnessError as error:
            found.append(Finding("warn", "Windows", error.message))
        try:
            for host, machine in product(HOSTS.values(), machines):
                found += await self._host(host, machine)
        finally:
            if self.probes and not was_running and self.may_start:
                await asyncio.to_thread(call_command, "stop", stdout=io.StringIO())
        if not found:
            return [Finding("warn", "hosts", f"None was found. After you install one: {home.command('init_hosts')}")]
        unsaved = [*(model_settings_unsaved() | toolchain_settings_unsaved())]
        if not (path := settings_saved().get("PATH")) or not finds_same_toolchains(path):
            unsaved.append("PATH")
        if self.probes and unsaved:
            problem = f"A daemon that a host starts will lack this shell's {', '.join(unsaved)}."
            found.append(Finding("warn", "settings", f"{problem} At a terminal, run: {home.command('init_hosts')}"))
        return found

    async def _host(self, host: Host, machine: Machine) -> list[Finding]:
        try:
            entries = {path: servers_read(path=path, key=host.key).get(NAME) for path in host.files(machine)}
        except HarnessError as error:
            return [Finding("FAIL", host.title, error.message)]
        return [await self._entry(host, machine, path, written) for path, written in entries.items()]

    async def _entry(self, host: Host, machine: Machine, path: Path, written: Any) -> Finding:
        register = home.command("init_hosts", "--host", host.name)
        if written is None:
            return Finding("warn", host.title, f"Harness is not in {path}. To add it: {register}")
        if is_foreign(written, machine.distribution):
            return Finding("warn", host.title, f'"{NAME}" in {path} is another program. Rename it, then: {register}')
        try:
            entry = entry_inside_wsl(msgspec.convert(written, Entry))
        except msgspec.ValidationError as error:
            return Finding("FAIL", host.title, f"The entry in {path} is wrong: {error}. To rewrite it: {register}")
        if is_switched_off(written):
            return Finding("warn", host.title, f"The entry in {path} is switched off. Switch it on there.")
        if (its_home := _home_of(entry)) != config.home:
            return Finding("warn", host.title, f"The entry in {path} is for {its_home}. To use this home: {register}")
        if not self.may_start:
            entry = msgspec.structs.replace(entry, args=[word for word in entry.args if word != "--start"])
        if (key := msgspec.json.encode(entry, order="sorted")) not in self.probes:
            from mcp_gateway.doctor.probe import entry_probe

            self.probes[key] = asyncio.create_task(entry_probe(entry, call=self.may_start))
        try:
            count = await self.probes[key]
        except HarnessError as error:
            fix = "" if error.code == "call_failed" else f" To rewrite it: {register}"
            return Finding("FAIL", host.title, f"The entry in {path} fails. {error.message}{fix}")
        held = "" if self.may_start else " No daemon was started, since it would resume unfinished work."
        return Finding("ok", host.title, f"The entry in {path} launches, with {count} tools.{held}")


def _home_of(entry: Entry) -> Path:
    folder = entry.env.get("HARNESS_HOME") or "~/.harnessd"
    if folder.startswith("~/"):
        folder = os.path.join(entry.env.get("HOME") or Path.home(), folder[2:])
    return Path("/", folder).resolve()
