"""Resolve a model name, as a user writes it, to a model."""

import asyncio
import importlib
import re
from collections.abc import Iterable
from contextlib import suppress

from conversations.providers.endpoints import ANTHROPIC, COMPATIBLE, FAKE, OPENAI, Endpoint, endpoints
from conversations.providers.fake import FakeModel
from conversations.providers.model import Model
from conversations.providers.transport import client_for
from harness_site import home
from harness_site.config import config
from harness_site.errors import HarnessError, Invalid, Unavailable

_NAME = re.compile(r"[^\s\0\ud800-\udfff]{1,200}")
_URL = re.compile(r"https?://([^\s/@\[\]]+@)?([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?(/\S*)?")


def model_resolve(name: str = "") -> Model:
    """The model of that name, or the default one. Contacts nothing."""
    name = name.strip() or config.model
    if name:
        model_name_check(name)
    if config.provider.lower() == FAKE.name or name == FAKE.name:
        return FakeModel(name or FAKE.name, FAKE, name or FAKE.name)
    name = name or _default_name()
    endpoint, remote_name = _route(name)
    if not endpoint.is_configured:
        raise _not_configured(f"The model {name} needs {endpoint.key_variable}")
    if not _URL.fullmatch(endpoint.url):
        raise _not_configured(f"{endpoint.url_variable} must be a URL, like {endpoint.default_url}")
    if not (endpoint.key.isascii() and endpoint.key.isprintable()):
        raise _not_configured(f"{endpoint.key_variable} contains a character that is not valid in a key")
    return Model(name, COMPATIBLE if endpoint is OPENAI and OPENAI.has_custom_url else endpoint, remote_name)


def model_name_check(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise Invalid("A model is written name or provider/name, in at most 200 characters and without spaces.")


def _not_configured(problem: str) -> Unavailable:
    return Unavailable(f"{problem}. {home.how_to_set()}", code="model_not_configured")


def _chosen_endpoint() -> Endpoint | None:
    if config.provider and config.provider.lower() not in endpoints():
        raise _not_configured(f"HARNESS_PROVIDER must be fake or one of {', '.join(endpoints())}")
    return endpoints().get(config.provider.lower())


def _default_name() -> str:
    endpoint = _chosen_endpoint() or next((each for each in (OPENAI, ANTHROPIC) if each.is_configured), None)
    if endpoint and endpoint.default_model:
        return endpoint.default_model
    raise _not_configured(
        "No model is configured. Harness needs OPENAI_API_KEY, ANTHROPIC_API_KEY, OPENAI_BASE_URL (any compatible "
        "server), or HARNESS_MODEL=provider/name with that provider's key; HARNESS_PROVIDER=fake tries it without one"
    )


def _route(name: str) -> tuple[Endpoint, str]:
    prefix, slash, rest = name.partition("/")
    named = endpoints().get(prefix.lower()) if slash else None
    if named and not rest:
        raise Invalid(f"Name a model after the provider: {prefix}/name.")
    if named and named.is_configured:
        return named, rest
    if chosen := _chosen_endpoint():
        return chosen, name
    if name.startswith("claude-") and (ANTHROPIC.is_configured or not OPENAI.has_custom_url):
        return ANTHROPIC, name
    # A compatible server's own names may have slashes: `Qwen/Qwen3-8B`, or a router's `anthropic/claude-opus-5`.
    if OPENAI.has_custom_url or not slash:
        return OPENAI, name
    if named:
        return named, rest
    raise Invalid(
        f"There is no provider {prefix!r}. Use one of {', '.join(endpoints())}, or set OPENAI_BASE_URL to its server."
    )


def models_configured(names: Iterable[str]) -> list[tuple[Model, bool]]:
    """The usable models among the default, `names` and each provider's own default, and whether each is the default."""
    defaults = [
        f"{each.name}/{each.default_model}"
        for each in endpoints().values()
        if each.default_model and each.key and not each.has_custom_url
    ]
    found: dict[str, tuple[Model, bool]] = {}
    for name in ("", *names, *defaults):
        with suppress(HarnessError):
            model = model_resolve(name)
            found.setdefault(model.id, (model, not name))
    return list(found.values())


async def warm_up() -> None:
    """Load the HTTP client and the price list, off the event loop, so that the first run need not wait."""
    with suppress(HarnessError):
        model = model_resolve()
        if model.endpoint is not FAKE:
            await client_for(model.endpoint)
            await asyncio.to_thread(importlib.import_module, "genai_prices.data")
