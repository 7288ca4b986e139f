"""Run a program for a caller, confined to the caller's workspace as far as its permissions ask and the kernel can."""

import asyncio
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, Unpack

from harness_site.auth.caller import Caller
from harness_site.config import MIB
from harness_site.errors import Invalid, NotFound, Unavailable
from runs.toolkit.tool import Call
from runs.toolkit.truncate import decode
from runs.workspace.paths import Root
from runs.workspace.sandbox.enforcement import enforcement
from runs.workspace.sandbox.environment import command_environment
from runs.workspace.sandbox.keeper import linux
from runs.workspace.sandbox.keeper.messages import Launch
from runs.workspace.sandbox.layout import git_ceiling, layout
from runs.workspace.sandbox.machine import Rule, carve, harness_files, is_under
from runs.workspace.sandbox.network.command import network_give
from runs.workspace.sandbox.process import Peer, Process, Sink
from runs.workspace.sandbox.protection import protected, protection_peers
from runs.workspace.sandbox.repository import system_git
from runs.workspace.sandbox.temporary import Temporary
from runs.workspace.workspaces import Extras, workspace_extras


class Setup(TypedDict, total=False):
    stdin: bytes
    folder: str | Path
    """Where the program starts. Default: the workspace."""
    read_paths: Sequence[str | Path]
    write_paths: Sequence[str | Path]
    """Further paths, which must exist and hold no link. They may lie in Harness's home."""
    variables: Mapping[str, str]
    unsandboxed: bool
    temporary: Temporary
    run: str
    """Commands of one run may signal and connect to each other."""
    call: Call
    """Under `network: "ask"`, who asks for its connections. Without it the program has no network."""
    public_hosts: bool
    """The program may reach every public host without approval."""
    peers: Sequence[Peer]
    """Further handlers for the keeper. One that is notified of calls needs `Enforcement.listener`."""


class Options(Setup, total=False):
    timeout_seconds: float
    """Default: 60."""
    max_output_bytes: int
    """For each stream. Default: 16 MiB."""


@dataclass(frozen=True, slots=True)
class Finished:
    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool
    truncated: bool
    """The program was stopped because its output passed the cap."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not self.timed_out and not self.truncated

    @property
    def text(self) -> str:
        return decode(self.stdout)

    @property
    def error(self) -> str:
        return "it took too long" if self.timed_out else decode(self.stderr[-2000:]).strip()


def is_confined(caller: Caller, *, unsandboxed: bool = False) -> bool:
    return caller.permissions.sandbox == "workspace" and not unsandboxed and bool(enforcement().mechanism)


async def start(
    caller: Caller, argv: Sequence[str], *, stdout: Sink, stderr: Sink | None = None, **setup: Unpack[Setup]
) -> Process:
    """This asks for no approval. A tool that runs a model's own command must first check `unenforced`."""
    launch, own = await asyncio.to_thread(_launch, caller, argv, await workspace_extras(caller), setup)
    network = []
    if "call" in setup and not setup.get("unsandboxed"):
        network = network_give(launch, setup["call"], public_hosts=setup.get("public_hosts", False))
    peers = [*own, *_peers(launch, [*setup.get("peers", ()), *network])]
    data = setup.get("stdin")
    with tempfile.TemporaryFile(buffering=0) if data else io.FileIO(os.devnull) as stdin:
        if data:
            await asyncio.to_thread(os.pwrite, stdin.fileno(), data, 0)
        return await Process.start(launch, stdin=stdin.fileno(), stdout=stdout, stderr=stderr, peers=peers)


async def run(caller: Caller, argv: Sequence[str], **options: Unpack[Options]) -> Finished:
    """Run a program to its end. Nothing that it started outlives this call, even if the call is cancelled."""
    timeout_seconds, cap = options.pop("timeout_seconds", 60), options.pop("max_output_bytes", 16 * MIB)
    stdout, stderr = bytearray(), bytearray()

    def collect(kept: bytearray, data: bytes) -> None:
        kept += data[: cap + 1 - len(kept)]
        if len(kept) > cap:
            process.interrupt()

    setup: Setup = options
    process = await start(
        caller, argv, stdout=lambda data: collect(stdout, data), stderr=lambda data: collect(stderr, data), **setup
    )
    try:
        await process.clock.wait(process.exited, timeout_seconds)
        timed_out = process.exit_code is None
    finally:
        await process.stop()
    exit_code = -9 if process.exit_code is None else process.exit_code
    return Finished(exit_code, bytes(stdout[:cap]), bytes(stderr[:cap]), timed_out, max(len(stdout), len(stderr)) > cap)


async def git(caller: Caller, *arguments: str, **options: Unpack[Options]) -> Finished:
    """Run git with no hooks or file monitor, and without taking locks that would block the user's own git."""
    settings = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.quotePath=false", "color.ui=false")
    variables = {"GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C.UTF-8", "LANGUAGE": ""}
    if is_confined(caller):
        variables["GIT_CONFIG_GLOBAL"] = os.devnull  # In the sandbox's home, the model can write that file.
    options["variables"] = {**variables, **options.get("variables", {})}
    program = "git" if is_confined(caller) else system_git()
    return await run(caller, [program, *(word for each in settings for word in ("-c", each)), *arguments], **options)


def _launch(caller: Caller, argv: Sequence[str], extras: Extras, setup: Setup) -> tuple[Launch, list[Peer]]:
    workspace = str(Root.of(caller).path)
    if not os.path.isdir(workspace):
        raise NotFound(f"The workspace {workspace} no longer exists.")
    if any("\0" in argument for argument in argv):
        raise Invalid("A command cannot hold a NUL character.")
    if not (program := shutil.which(argv[0])):
        raise Unavailable(f"{argv[0]} is not on Harness's PATH. Install it.")
    confined = is_confined(caller, unsandboxed=setup.get("unsandboxed", False))
    place = layout(workspace, caller.origin)
    rules = [*place.rules, *_owners_rules(workspace, extras, place.hidden)]
    for access, paths in (("read", setup.get("read_paths", ())), ("write", setup.get("write_paths", ()))):
        rules += (rule for path in paths for rule in carve(str(path), access, place.hidden))
    rules = protected(rules)
    may_ask = caller.permissions.network == "ask" and ("call" in setup or setup.get("unsandboxed", False))
    has_network = caller.permissions.network == "allow" or may_ask
    launch = Launch(
        argv=[program, *argv[1:]],
        folder=str(setup.get("folder", workspace)),
        variables={
            **command_environment(confined=confined),
            **(place.variables if confined else {}),
            "GIT_CEILING_DIRECTORIES": git_ceiling(workspace, place.repository),
            **extras.variables,
            **setup.get("variables", {}),
        },
        rules=rules if confined else None,
        network=has_network or not enforcement().denies_network,
        abi=enforcement().abi,
        stand_ins=list(enforcement().stand_ins) if confined else [],
        files=place.files if confined else {},
        links=place.links if confined else {},
    )
    if "temporary" in setup:
        setup["temporary"].give_to(launch)
    if enforcement().listener:  # The keeper writes there for the command.
        rules[:] = [(path, "peek" if access == "share" else access) for path, access in rules]
    if confined and "run" in setup:
        launch["run"] = linux.RUN_PREFIX + hashlib.sha256(setup["run"].encode()).hexdigest()[:8]
    if not confined:
        return launch, []
    peers = protection_peers(rules, [workspace, *place.outer_git, *extras.write_paths])
    if enforcement().listener and (copies := place.above.copies_for(workspace, " ".join(argv))):
        peers.append(Peer("copies", copies))
    return launch, peers


def _peers(launch: Launch, given: Sequence[Peer]) -> list[Peer]:
    """The keeper's guards see a call in this order."""
    here, names = enforcement(), {peer.name for peer in given}
    own = []
    if here.listener and launch["rules"] is not None:
        own += [Peer("signals"), Peer("metadata"), Peer("terminals"), *[Peer("moves")] * (here.abi < linux.MOVES_ABI)]
    if any(access == "peek" for _, access in launch["rules"] or ()):
        own.append(Peer("shared_memory"))
    # Without copies the keeper cannot connect a TCP socket, unless the network's handler made it.
    can_connect = here.listener and (here.copies_descriptors or not launch["network"])
    if ("network" in names and here.listener) or ("sockets" in launch["stand_ins"] and can_connect):
        own.append(Peer("sockets", here.copies_descriptors))
    return sorted([*own, *given], key=lambda peer: peer.name == "denials")


def _owners_rules(workspace: str, extras: Extras, hidden: frozenset[str]) -> Iterator[Rule]:
    writable = {workspace, *map(str, extras.write_paths)}
    for access, paths in (("read", extras.read_paths), ("write", extras.write_paths)):
        for path in map(str, paths):
            # A link is followed only where no sandbox could have made it.
            real = path if any(is_under(path, other) for other in writable - {path}) else os.path.realpath(path)
            if not any(is_under(real, own) for own in harness_files()):
                yield from carve(real, access, hidden)
