"""From a name as callers write it (`canary.vault.read`, `vault.read`) to the one tool that it means."""

import asyncio
import difflib
import functools

from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.errors import Conflict, NotFound
from harness_site.text import shorten
from runs.toolkit import registry
from runs.toolkit.registry import Apps, Named
from runs.toolkit.tool import HARNESS_APP, Tool

MAX_NAME_CHARACTERS = 400
MAX_SUGGESTIONS = 5


@functools.cache
def built_in_capabilities() -> dict[str, dict[str, Tool]]:
    """By bundleId, then name. The tools that dispatch to capabilities, or serve a connection, are not among them."""
    found: dict[str, dict[str, Tool]] = {}
    for (app, name), tool in registry.built_in().items():
        if not (app == HARNESS_APP and (name.startswith("wh_") or name == "subscribe_run")):
            found.setdefault(app, {})[name] = tool
    return found


async def app_resolve(caller: Caller, name: str) -> str:
    """The bundleId that `name` is, or is the last label of."""
    return _the_app(await registry.apps(caller), name).bundle_id


async def tool_resolve(caller: Caller, name: str, *, app: str = "") -> Tool:
    """The tool that `name` means for this caller. With `app`, only that app's tools count."""
    apps = await registry.apps(caller)
    name = shorten(name, MAX_NAME_CHARACTERS)
    if app:
        only = _the_app(apps, app)
        if name in only.tools:
            return only.tools[name]
        prefix, _, rest = name.partition(".")
        is_short = rest and prefix == _label(only.bundle_id)
        return await _declared(only, rest if is_short else name.removeprefix(f"{only.bundle_id}."))

    same_prefix: list[str] = []
    prefix = name
    while prefix := prefix.rpartition(".")[0]:
        capability = name[len(prefix) + 1 :]
        if len(matches := _apps_called(apps, prefix)) == 1 and capability:
            return await _declared(matches[0], capability)
        same_prefix += [f"{match.bundle_id}.{capability}" for match in matches if capability]

    having = [each for each in apps.values() if name in each.tools]
    if len(having) > 1:
        having = [each for each in having if each.tools[name].enabled] or having
        default = _apps_called(apps, config.webharness_default_app)
        having = [each for each in having if [each] == default] or having
    if len(having) == 1:
        return having[0].tools[name]
    if candidates := [f"{each.bundle_id}.{name}" for each in having] or same_prefix:
        raise _ambiguous(name, candidates)
    if name.count(".") >= 2:
        raise _unknown_app(f"{name!r} does not begin with an app's name.", apps)
    raise await _not_found(f"No app has {name!r}.", name, list(apps.values()), code="tool_not_found")


def _label(bundle_id: str) -> str:
    return bundle_id.rpartition(".")[2]


def _apps_called(apps: Apps, name: str) -> list[Named]:
    if name in apps:
        return [apps[name]]
    matches = [app for bundle_id, app in apps.items() if _label(bundle_id) == name]
    return [app for app in matches if not app.is_gone] or matches


def _the_app(apps: Apps, name: str) -> Named:
    if not (matches := _apps_called(apps, name)):
        raise _unknown_app(f"There is no app {shorten(name, MAX_NAME_CHARACTERS)!r}.", apps)
    if len(matches) > 1:
        raise _ambiguous(name, [match.bundle_id for match in matches])
    return matches[0]


async def _declared(app: Named, capability: str) -> Tool:
    if tool := app.tools.get(capability) or await app.look_for(capability):
        return tool
    problem, details = f"{app.bundle_id} has no capability {capability!r}.", {"bundleId": app.bundle_id}
    raise await _not_found(problem, capability, [app], code="capability_not_declared", needed=capability, **details)


async def _not_found(problem: str, name: str, apps: list[Named], **details: str) -> NotFound:
    suggestions = await asyncio.to_thread(_similar_names, name, apps)
    advice = f"Did you mean {suggestions[0]}?" if suggestions else "Write app.capability, as wh_discover lists them."
    return NotFound(f"{problem} {advice}", suggestions=suggestions, **details)


def _similar_names(name: str, apps: list[Named]) -> list[str]:
    """The full names that are spelled most like `name`, with or without their app's."""
    tools = [tool for app in apps for tool in app.tools.values() if tool.enabled]
    spellings = {f"{_label(tool.app)}.{tool.name}": tool for tool in tools} | {tool.name: tool for tool in tools}
    close = difflib.get_close_matches(name, spellings, n=MAX_SUGGESTIONS)
    close += [spelling for spelling in spellings if name and name.lower() in spelling.lower()]
    return list(dict.fromkeys(spellings[spelling].full_name for spelling in close))[:MAX_SUGGESTIONS]


def _ambiguous(name: str, candidates: list[str]) -> Conflict:
    message = f"{name!r} could be {' or '.join(candidates)}. Write the one that you mean."
    return Conflict(message, code="ambiguous_tool", candidates=candidates)


def _unknown_app(problem: str, apps: Apps) -> NotFound:
    available = [bundle_id for bundle_id, app in apps.items() if not app.is_gone]
    return NotFound(f"{problem} The apps are: {', '.join(available)}.", code="unknown_app", available=available)
