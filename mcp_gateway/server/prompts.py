"""Recipes as prompts, which most hosts offer as slash commands."""

from harness_site.auth.caller import Caller, Scope
from harness_site.db import db
from harness_site.text import Json, json_text
from mcp_gateway.server import rpc
from mcp_gateway.server.connection import Handler, Request
from mcp_gateway.server.rpc import RpcError
from mcp_gateway.server.surfaces import page
from recipes.plans import Definition
from recipes.services import recipe_get, recipe_list, recipe_param_parse, recipe_params, recipe_plan
from recipes.variables import as_text


async def recipes_of(caller: Caller) -> list[Definition]:
    """Empty for a key that may not read them, since a host drops the whole server if a list request fails."""
    may_read = caller.can(Scope.TOOLS_CALL) or caller.can(Scope.RUNS_READ)
    return [recipe.definition for recipe in await db(recipe_list, caller=caller)] if may_read else []


def _describe(recipe: Definition) -> Json:
    arguments = [
        {"name": name, "required": default is None}
        | ({} if default is None else {"description": f"Default: {json_text(default)}"})
        for name, default in recipe_params(recipe).items()
    ]
    return {"name": recipe.name, "description": recipe.description or f"Run {recipe.name}.", "arguments": arguments}


async def list_prompts(request: Request) -> Json:
    return page(request, "prompts", list(map(_describe, await recipes_of(request.caller))))


async def get_prompt(request: Request) -> Json:
    recipe = (await db(recipe_get, caller=request.caller, name=request.text("name"))).definition
    takes, given = recipe_params(recipe), request.params.get("arguments") or {}
    if not isinstance(given, dict):
        raise RpcError(rpc.INVALID_PARAMS, '"arguments" must be an object.')
    # A prompt's arguments are all text, and blank where the person typed nothing.
    params = {
        name: recipe_param_parse(name, as_text(value), default=takes.get(name))
        for name, value in given.items()
        if value != ""
    }
    if missing := takes.keys() - recipe_plan(definition=recipe, params=params).params.keys():
        raise RpcError(rpc.INVALID_PARAMS, f"{recipe.name} needs: {', '.join(sorted(missing))}.")
    text = (
        f"Run my Harness recipe {recipe.name}, and tell me the result. "
        f"Call wh_call with: {json_text({'recipe': recipe.name, 'params': params})}\n"
        "If you have no wh_call, use run_recipe, or start a run and have its agent use it."
    )
    message = {"role": "user", "content": {"type": "text", "text": text}}
    return {"description": _describe(recipe)["description"], "messages": [message]}


HANDLERS: dict[str, Handler] = {"prompts/list": list_prompts, "prompts/get": get_prompt}
