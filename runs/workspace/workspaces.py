"""Which folders runs may work in."""

import functools
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from django.db.models import Q
from django.utils import timezone

from harness_site import home
from harness_site.auth.caller import DEFAULT_TENANT, Caller, Scope, owner
from harness_site.auth.keys import digest, name_check
from harness_site.config import CHECKOUT, ENV_FILES, config
from harness_site.db import bus, db, lock_name, retried_transaction, transaction
from harness_site.db.memo import Memo
from harness_site.errors import Conflict, Forbidden, Invalid, NotFound
from runs.models import Approval, Schedule, Workspace
from runs.policy.approvals import Need, approval_approve, approval_obtain
from runs.policy.scheduled import unscheduled_check
from runs.toolkit.tool import Call, Tier

WORKSPACES_TOPIC = "workspaces"
"""Publish this after changing a `Workspace`."""
NEW_FOLDER = "harness.workspace.add"
"""The name under which a new folder's approval is asked."""


class Extras(msgspec.Struct, frozen=True):
    """What the owner has added to a workspace's sandbox."""

    read_paths: tuple[Path, ...] = ()
    write_paths: tuple[Path, ...] = ()
    variables: dict[str, str] = {}


def _load(tenant: str) -> list[Workspace]:
    return list(Workspace.objects.filter(Q(tenant=tenant) | Q(shared=True)))


_registered = Memo(_load, topic=WORKSPACES_TOPIC)


def _reason_to_refuse(folder: Path) -> str:
    for private in (Path.home().resolve(), config.home, config.webharness_home, *map(Path.resolve, ENV_FILES)):
        if private.is_relative_to(folder):
            return f"it would give the agent all of {private}"
    for own in (config.home, config.webharness_home):
        if folder.is_relative_to(own):
            return f"{own} is Harness's own"
    return ""


def workspace_check(path: str | Path) -> Path:
    """The resolved folder, if it may be a workspace."""
    folder = Path(os.path.realpath(os.path.expanduser(path)))
    if reason := _reason_to_refuse(folder):
        raise Invalid(f"{folder} cannot be a workspace: {reason}. Choose a project's folder.", code="invalid_workspace")
    if not os.path.isdir(folder):
        raise Invalid(f"{folder} is not a folder on the machine where Harness runs.", code="invalid_workspace")
    return folder


@functools.cache
def workspace_default() -> Path:
    """This process's own workspace. An unsafe folder is refused if it was configured, and else replaced."""
    folder = Path(config.workspace or config.default_workspace or ".").expanduser().resolve()
    # A run there could rewrite Harness, which runs outside the sandbox.
    holds_harness = CHECKOUT.is_relative_to(folder) and (CHECKOUT / "manage.py").exists()
    if not config.workspace and (holds_harness or _reason_to_refuse(folder)):
        folder = Path.home() / "harness-workspace"
    if not config.workspace:
        folder.mkdir(parents=True, exist_ok=True)
    return workspace_check(folder)


def _own_folder(tenant: str) -> Path:
    """The daemon's workspace is the default tenant's. Each other tenant has a folder to itself."""
    if tenant == DEFAULT_TENANT:
        return workspace_default()
    folder = home.path("tenants") / f"{tenant}-{digest(tenant)[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def workspace_resolve(*, caller: Caller, wanted: str = "") -> tuple[Path, bool]:
    """The folder that a name or path means (default: the caller's), and whether it needs no approval."""
    if caller.lineage:
        folder = Path(os.path.realpath(Path(caller.workspace, wanted)))
        if not folder.is_relative_to(caller.workspace) or not os.path.isdir(folder):
            raise Forbidden(f"What a run starts can work only in or under its workspace, {caller.workspace}.")
        return folder, True

    own = _own_folder(caller.tenant)
    if not (wanted or caller.workspace):
        return own, True
    registered = _load(caller.tenant)
    roots = [own, *(Path(workspace.path) for workspace in registered)]
    if caller.workspace_granted:
        roots.append(Path(caller.workspace))
    start = Path(caller.workspace) if caller.workspace and not _reason_to_refuse(Path(caller.workspace)) else own
    folder = Path(os.path.realpath(_path_for(wanted, start, registered, roots)))

    is_known = any(folder.is_relative_to(root) for root in roots)
    if not is_known and caller.tenant != DEFAULT_TENANT:
        raise NotFound(f"The owner has not shared {wanted} with this tenant.", code="unknown_workspace")
    if not (folder.is_relative_to(own) and os.path.isdir(folder)):  # A tenant's own folder is in Harness's home.
        workspace_check(folder)
    return folder, is_known


def _path_for(wanted: str, start: Path, registered: list[Workspace], roots: list[Path]) -> Path:
    """A registered name, a path from `start`, or the name of a folder directly inside one of the roots."""
    if named := [workspace.path for workspace in registered if wanted and workspace.name == wanted]:
        return Path(named[0])
    if not wanted or wanted.startswith(("/", "~", ".")):
        return start / os.path.expanduser(wanted)
    if len(inside := {root / wanted for root in roots if os.path.isdir(root / wanted)}) == 1:
        return inside.pop()
    choices = sorted(map(str, inside)) or [*(f"{each.name} ({each.path})" for each in registered), str(roots[0])]
    raise Invalid(
        f"{wanted!r} names {'several folders' if inside else 'no workspace'}. "
        f"Give a folder's absolute path, or one of: {', '.join(choices)}.",
        code="unknown_workspace",
    )


@retried_transaction
def workspace_add(*, caller: Caller, path: str, name: str = "", shared: bool = False) -> Workspace:
    caller.require(Scope.ADMIN)
    folder = workspace_check(path)
    lock_name("workspaces")
    others = Workspace.objects.exclude(path=str(folder))
    if name and others.filter(name=name).exists():
        raise Conflict(f"Another workspace is named {name!r}. Choose another name.")
    if not (workspace := Workspace.objects.filter(path=str(folder)).first()):
        is_taken = others.filter(name=folder.name).exists()
        workspace = Workspace(
            path=str(folder), name=f"{folder.name}-{digest(str(folder))[:6]}" if is_taken else folder.name
        )
    workspace.name, workspace.shared = name or workspace.name, shared
    workspace.tenant = name_check(caller.tenant, "tenant")
    workspace.save()
    bus.publish(WORKSPACES_TOPIC)
    # Runs that wait for this folder need no answer of their own now.
    waiting = Approval.objects.filter(status=Approval.Status.PENDING, tool=NEW_FOLDER, tenant=caller.tenant)
    for approval in waiting.filter(expires_at__gt=timezone.now()):
        if Path(approval.arguments["path"]).is_relative_to(folder):
            with suppress(Conflict):  # It has just been answered.
                approval_approve(caller=caller, approval_id=approval.id)
    return workspace


async def workspace_obtain(call: Call) -> None:
    """Ask a person whether the caller's folder may be a workspace, and register it. Raises `ConsentDenied`."""
    folder = call.caller.workspace
    need = Need(
        tool=NEW_FOLDER,
        tier=Tier.DANGEROUS,
        arguments={"path": folder},
        reason=f"This would work in {folder}. Approval lets this and later runs read and change all of it.",
        fix=home.command("workspace", "add", folder),
    )
    await approval_obtain(call, need)
    await db(workspace_add, caller=owner(call.caller.tenant), path=folder)


@transaction()
def workspace_remove(*, caller: Caller, name: str) -> None:
    """Forget a workspace, by its name or path. Its files stay."""
    caller.require(Scope.ADMIN)
    lock_name("workspaces")
    named = Workspace.objects.filter(Q(name=name) | Q(path=os.path.realpath(os.path.expanduser(name))))
    unscheduled_check(caller, name, [schedule for workspace in named for schedule in _schedules_needing(workspace)])
    if not named.delete()[0]:
        raise NotFound(f"There is no workspace {name!r}. List them with: {home.command('workspace', 'list')}")
    bus.publish(WORKSPACES_TOPIC)


def _schedules_needing(workspace: Workspace) -> list[Schedule]:
    """The schedules whose folder is in this workspace and in no other."""
    others = [str(workspace_default()), *Workspace.objects.exclude(id=workspace.id).values_list("path", flat=True)]

    def needs_it(schedule: Schedule) -> bool:
        folder = Path(schedule.request.workspace if schedule.request else schedule.caller.workspace)
        return folder.is_relative_to(workspace.path) and not any(map(folder.is_relative_to, others))

    return list(filter(needs_it, Schedule.objects.defer("params")))


async def workspace_extras(caller: Caller) -> Extras:
    """From each registered workspace that holds the caller's folder."""
    folder = Path(caller.folder)
    outer = [workspace for workspace in await _registered.aget(caller.tenant) if folder.is_relative_to(workspace.path)]
    outer.sort(key=lambda workspace: len(workspace.path))

    def lines(field: str) -> list[str]:
        return [line.strip() for workspace in outer for line in getattr(workspace, field).splitlines() if line.strip()]

    # A colleague may not see the variables, and a command could print them.
    pairs = [] if caller.is_colleague else [line.partition("=") for line in lines("variables")]
    return Extras(
        read_paths=tuple(Path(line).expanduser() for line in lines("read_paths")),
        write_paths=tuple(Path(line).expanduser() for line in lines("write_paths")),
        variables={
            name: value if is_set else os.environ[name] for name, is_set, value in pairs if is_set or name in os.environ
        },
    )
