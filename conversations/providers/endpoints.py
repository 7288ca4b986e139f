"""The servers that provide models. To add a compatible one, add a row here or call `endpoint_add` in a plugin."""

import functools
import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
from django.utils.module_loading import autodiscover_modules

from conversations.providers.base import Wire
from conversations.providers.chat import ChatWire
from conversations.providers.messages import MessagesWire
from conversations.providers.responses import ResponsesWire


class Endpoint(msgspec.Struct, frozen=True):
    name: str
    """What comes before the slash in a model's name."""
    default_url: str
    wire: type[Wire] = ChatWire
    default_model: str = ""
    price_list: str = ""
    """Its id in `genai-prices`, where that is not its name."""
    prefix: str = ""
    """The prefix of its environment variables, if that differs from its name."""
    is_local: bool = False
    """It needs no key, and its models are free."""

    @property
    def variable_prefix(self) -> str:
        return self.prefix or self.name.upper().replace("-", "_")

    @property
    def key_variable(self) -> str:
        return f"{self.variable_prefix}_API_KEY"

    @property
    def url_variable(self) -> str:
        return f"{self.variable_prefix}_BASE_URL"

    @property
    def key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    @property
    def url(self) -> str:
        return os.environ.get(self.url_variable, "").strip().rstrip("/") or self.default_url

    @property
    def has_custom_url(self) -> bool:
        return self.url != self.default_url

    @property
    def is_generic(self) -> bool:
        """Whether it represents any server that uses its wire, rather than one company's service."""
        return self.url_variable in (OPENAI.url_variable, ANTHROPIC.url_variable)

    @property
    def is_nearby(self) -> bool:
        """Whether its address is on this machine or a private network, as far as the address itself shows."""
        host = urlsplit(self.url).hostname or ""
        with suppress(ValueError):
            return not ipaddress.ip_address(host).is_global
        return "." not in host or host.endswith((".localhost", ".local", ".internal", ".lan", ".home.arpa", ".ts.net"))

    @property
    def is_configured(self) -> bool:
        return bool(self.key) or self.has_custom_url or self.is_local


OPENAI = Endpoint("openai", "https://api.openai.com/v1", ResponsesWire, "gpt-6.2-sol")
# What `openai` means once OPENAI_BASE_URL is set: every compatible server supports Chat Completions.
COMPATIBLE = msgspec.structs.replace(OPENAI, wire=ChatWire)
ANTHROPIC = Endpoint("anthropic", "https://api.anthropic.com", MessagesWire, "claude-sonnet-5-6")
FAKE = Endpoint("fake", "", is_local=True)

_endpoints = {
    endpoint.name: endpoint
    for endpoint in (
        OPENAI,
        ANTHROPIC,
        Endpoint("openai-responses", OPENAI.default_url, ResponsesWire, price_list="openai", prefix="OPENAI"),
        Endpoint("deepseek", "https://api.deepseek.com", default_model="deepseek-v4-pro"),
        Endpoint("groq", "https://api.groq.com/openai/v1", default_model="openai/gpt-oss-120b"),
        Endpoint("xai", "https://api.x.ai/v1", price_list="x-ai"),
        Endpoint("openrouter", "https://openrouter.ai/api/v1"),
        Endpoint("gemini", "https://generativelanguage.googleapis.com/v1beta/openai", price_list="google"),
        Endpoint("ollama", "http://127.0.0.1:11434/v1", is_local=True),
        Endpoint("lmstudio", "http://127.0.0.1:1234/v1", is_local=True),
    )
}


def endpoint_add(endpoint: Endpoint) -> None:
    """For the `providers` module of a plugin's app."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", endpoint.name):
        raise ValueError(f"A provider's name is lower-case letters, digits, _ and -, unlike {endpoint.name!r}.")
    if endpoint.name == FAKE.name or _endpoints.setdefault(endpoint.name, endpoint) != endpoint:
        raise ValueError(f"Two providers are named {endpoint.name}.")


@functools.cache
def endpoints() -> Mapping[str, Endpoint]:
    """The built-in endpoints, and those that each app's `providers` module adds."""
    autodiscover_modules("providers")
    return _endpoints
