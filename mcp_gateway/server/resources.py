"""Runs, diffs, conversations and recipes as resources."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import quote, unquote

from conversations.models import conversation_name
from conversations.services import conversation_get
from harness_site.auth.caller import Caller, Scope
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import NotFound
from harness_site.text import Json, json_text, shorten
from mcp_gateway.server import rpc
from mcp_gateway.server.connection import Handler, Request, member
from mcp_gateway.server.prompts import recipes_of
from mcp_gateway.server.rpc import RpcError
from mcp_gateway.server.surfaces import BAD_CURSOR
from recipes.files import RECIPES_TOPIC
from recipes.services import recipe_get
from runs import gate
from runs.models import Run
from runs.notify.events import conversation_topic, status_topic
from runs.services.runs import run_list
from runs.toolkit import registry
from runs.toolkit.tool import Call

RUNS_PER_PAGE = 50


@dataclass(frozen=True)
class Kind:
    template: str
    name: str
    description: str
    read: Callable[[Request, str], Awaitable[str]]
    topic: Callable[[str], str]
    """Published when the resource with that id has changed."""

    def id_in(self, uri: str) -> str | None:
        match = re.fullmatch(re.sub(r"\{\w+\}", "([^/]+)", self.template), uri)
        return match and unquote(match[1])

    def entry(self, id: str, title: str) -> Json:
        uri = re.sub(r"\{\w+\}", quote(id, safe=""), self.template)
        return {"uri": uri, "name": id, "title": shorten(" ".join(title.split()), 80), "mimeType": "application/json"}


def _by_tool(name: str, argument: str) -> Callable[[Request, str], Awaitable[str]]:
    async def read(request: Request, id: str) -> str:
        call = Call(request.caller, request.connection.session)
        return (await gate.call(call, registry.get(name), {argument: id})).text

    return read


async def _read_recipe(request: Request, name: str) -> str:
    return json_text((await db(recipe_get, caller=request.caller, name=name)).definition)


RUN = Kind(
    "harness://runs/{id}", "run", "A run's status, output and cost.", _by_tool("get_run_status", "run_id"), status_topic
)
DIFF = Kind("harness://runs/{id}/diff", "diff", "What a run changed.", _by_tool("get_run_diff", "run_id"), status_topic)
CONVERSATION = Kind(
    "harness://conversations/{id}",
    "conversation",
    "A conversation's messages.",
    _by_tool("get_conversation", "conversation_id"),
    conversation_topic,
)
RECIPE = Kind("harness://recipes/{name}", "recipe", "A saved plan of calls.", _read_recipe, lambda _: RECIPES_TOPIC)
KINDS = (RUN, DIFF, CONVERSATION, RECIPE)


def _not_found(request: Request, uri: str, message: str) -> RpcError:
    return RpcError(rpc.INVALID_PARAMS if request.stateless else rpc.RESOURCE_NOT_FOUND, message, {"uri": uri})


def _parse(request: Request, uri: str) -> tuple[Kind, str]:
    for kind in KINDS:
        if id := kind.id_in(uri):
            return kind, id
    raise _not_found(request, uri, f"A resource's URI is one of: {', '.join(kind.template for kind in KINDS)}.")


async def _text(request: Request, uri: str) -> str:
    kind, id = _parse(request, uri)
    try:
        return await kind.read(request, id)
    except NotFound as error:
        raise _not_found(request, uri, error.message) from None


async def topic(request: Request, uri: str) -> str:
    """What to listen to for changes, if the caller may read the resource."""
    kind, id = _parse(request, uri)
    await _text(request, RUN.entry(id, "")["uri"] if kind is DIFF else uri)  # A diff is costly to make.
    if kind is CONVERSATION:  # Another tenant may use the same id.
        id = (await db(conversation_get, caller=request.caller, conversation_id=id)).id
    return kind.topic(id)


async def read(request: Request) -> Json:
    uri = request.text("uri")
    return {"contents": [{"uri": uri, "mimeType": "application/json", "text": await _text(request, uri)}]}


async def _runs(caller: Caller, cursor: str = "") -> tuple[list[Run], str | None]:
    if not caller.can(Scope.RUNS_READ):
        return [], None
    return await db(run_list, caller=caller, limit=min(RUNS_PER_PAGE, config.max_page_size), cursor=cursor)


async def list_resources(request: Request) -> Json:
    """The recipes, and then the runs, newest first."""
    cursor = request.text("cursor") if request.params.get("cursor") else ""
    if cursor and not cursor.startswith("run_"):
        raise RpcError(rpc.INVALID_PARAMS, BAD_CURSOR)
    recipes = [] if cursor else await recipes_of(request.caller)
    runs, following = await _runs(request.caller, cursor)
    entries = [RECIPE.entry(recipe.name, recipe.description or recipe.name) for recipe in recipes]
    entries += [RUN.entry(run.id, run.prompt[:200]) for run in runs]
    return {"resources": entries} | ({"nextCursor": following} if following else {})


async def list_templates(request: Request) -> Json:
    templates = [{"uriTemplate": kind.template, "name": kind.name, "description": kind.description} for kind in KINDS]
    return {"resourceTemplates": [template | {"mimeType": "application/json"} for template in templates]}


async def complete(request: Request) -> Json:
    """Offer the ids of recent runs and their conversations, and the names of recipes."""
    template, prefix = member(request.params.get("ref"), "uri"), member(request.params.get("argument"), "value")
    ids = []
    if template in (RUN.template, DIFF.template, CONVERSATION.template):
        runs, _ = await _runs(request.caller)
        ids = [conversation_name(run.conversation_id) if template == CONVERSATION.template else run.id for run in runs]
    elif template == RECIPE.template:
        ids = [recipe.name for recipe in await recipes_of(request.caller)]
    return {"completion": {"values": [id for id in dict.fromkeys(ids) if id.startswith(str(prefix or ""))][:100]}}


HANDLERS: dict[str, Handler] = {
    "resources/list": list_resources,
    "resources/templates/list": list_templates,
    "resources/read": read,
    "completion/complete": complete,
}
