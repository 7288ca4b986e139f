"""The folders that a server gets when it asks for its roots."""

import functools
import itertools
import os
from pathlib import Path

from harness_site.auth.caller import Caller
from harness_site.db import db
from harness_site.errors import HarnessError
from mcp_gateway.apps.app import Roots
from mcp_gateway.models import Server
from runs.workspace.workspaces import workspace_resolve


def folders_named(server: Server) -> Roots:
    """The folders at the end of its command line.

    The filesystem server replaces those by its roots. With a caller's workspace as the root, it would lose the
    folders that the owner chose, and write outside the sandbox in one that the owner did not choose.
    """
    words = itertools.takewhile(lambda word: word.startswith(("/", "~", ".")), reversed(server.args))
    paths = [os.path.join(server.cwd or Path.home(), os.path.expanduser(word)) for word in words]
    return tuple(os.path.normpath(path) for path in reversed(paths) if os.path.isdir(path))


async def roots_of(caller: Caller) -> Roots:
    """The caller's workspace, unless that folder still needs a person's approval."""
    if caller.workspace and caller.workspace_granted:
        return (caller.workspace,)
    try:
        if not caller.workspace:
            return _default_roots(caller.tenant)
        folder, is_allowed = await db(workspace_resolve, caller=caller)
    except HarnessError:
        return ()
    return (str(folder),) if is_allowed else ()


@functools.cache
def _default_roots(tenant: str) -> Roots:
    return (str(workspace_resolve(caller=Caller(key="", scopes=frozenset(), tenant=tenant))[0]),)
