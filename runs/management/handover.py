"""Ask the daemon to start a run for the terminal.

The daemon checks the request against its own models and limits, so the shell needs no model key.
"""

from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from django.db.models import Q

from conversations.providers import model_resolve
from harness_site import home
from harness_site.auth.caller import Caller
from harness_site.auth.keys import ticket_create
from harness_site.commands import command
from harness_site.config import config
from harness_site.daemon_start import START_SECONDS, daemon_start, shell_environment
from harness_site.errors import HarnessError, Unavailable
from runs.management.terminal import show_line
from runs.models import Workspace
from runs.workspace.workspaces import workspace_add


def daemon_ensure(model: str) -> None:
    """A daemon that is started here has this shell's settings, as with `harness serve`."""
    if not home.daemon_running():
        model_resolve(model)  # Raises, so that no daemon starts without a usable model.
        daemon_start(shell_environment())
        show_line(f"Started the daemon. To end it: {command('stop')}", dim=True)


def daemon_post(caller: Caller, path: str, body: object) -> str:
    """The id of the run that the request started."""
    if not (daemon := home.daemon_running()):
        raise Unavailable(f"The daemon has just ended. Start it with: {command('start')}")
    headers = {"authorization": f"Bearer {ticket_create(caller)}", "content-type": "application/json"}
    try:
        with closing(HTTPConnection(urlsplit(daemon.url).netloc, timeout=START_SECONDS)) as connection:
            connection.request("POST", path, msgspec.json.encode(body), headers)
            reply = msgspec.json.decode(connection.getresponse().read())
    except (OSError, HTTPException, msgspec.DecodeError):
        raise Unavailable(
            f"The daemon at {daemon.url} did not answer. To see whether it took the run: {command('runs')}"
        ) from None
    if not (error := reply.get("error")):
        return str(reply["run_id"])
    if error["code"] == "unauthorized":
        raise Unavailable(f"The daemon is of an older version. End it, and try again: {command('stop')}")
    if error["code"] == "model_not_configured":
        raise Unavailable(f"The running daemon has its own settings, not this shell's. {error['message']}")
    raise HarnessError(error["message"], code=error["code"])


def folder_register(caller: Caller) -> None:
    """Make the caller's folder a workspace, unless it is in one, so that any host can continue its runs."""
    folder = Path(caller.workspace)
    usable = Q(path__in=map(str, folder.parents)) & (Q(tenant=caller.tenant) | Q(shared=True))
    is_default = config.workspace and folder.is_relative_to(Path(config.workspace).expanduser().resolve())
    if not (is_default or Workspace.objects.filter(usable | Q(path=str(folder))).exists()):
        workspace_add(caller=caller, path=str(folder))
        show_line(f"Registered {folder} as a workspace.", dim=True)
