"""Ask a model's server how large a window it serves, and what kind of server it is."""

import time
from typing import Any, NamedTuple
from urllib.parse import quote

from cachetools import LRUCache

from conversations.providers.endpoints import Endpoint
from conversations.providers.messages import MessagesWire
from conversations.providers.model import Model
from conversations.providers.transport import client_for

REMOTE_SECONDS = 600
# A server on the user's machine may be started again with another window.
NEARBY_SECONDS = 30

# Most reliable first: a model may be loaded with a smaller window than it was trained for.
_WINDOW_FIELDS = (
    ("loaded_context_length",),  # LM Studio
    ("meta", "n_ctx"),  # llama.cpp
    ("max_model_len",),  # vLLM, SGLang
    ("max_input_tokens",),  # Anthropic, LiteLLM
    ("inputTokenLimit",),  # Gemini
    ("context_length",),  # OpenRouter, Together, Ollama
    ("context_window",),  # Groq
)
# What a server's list of models says under `owned_by`.
_LOCAL_SERVERS = {
    "llamacpp": "llama.cpp",
    "vllm": "vllm",
    "sglang": "sglang",
    "library": "ollama",
    "organization_owner": "lmstudio",
}


class ServerInfo(NamedTuple):
    window: int | None = None
    server: str = ""
    """The server's name, if it is one of the programs that run a model on the user's own hardware."""

    @property
    def truncates(self) -> bool:
        """Whether the server silently drops part of a request that exceeds this window."""
        return self.server == "ollama" and bool(self.window)

    @property
    def is_model_unloaded(self) -> bool:
        """Ollama and LM Studio give a window only while the model is loaded, which the first request causes."""
        return bool(self.server) and not self.window


_answers: LRUCache[tuple[str, str], tuple[ServerInfo, float]] = LRUCache(256)


async def server_info_get(model: Model) -> ServerInfo:
    """Never fails: if the server does not answer, the result is empty."""
    key = (model.endpoint.url, model.id)
    earlier, expires = _answers.get(key, (ServerInfo(), 0))
    if time.monotonic() < expires:
        return earlier
    info = await _ask(model.endpoint, model.remote_name)
    seconds = 0 if info.is_model_unloaded else NEARBY_SECONDS if model.endpoint.is_nearby else REMOTE_SECONDS
    info = info if info.window or not earlier.window else earlier
    _answers[key] = info, time.monotonic() + seconds
    return info


async def _ask(endpoint: Endpoint, name: str) -> ServerInfo:
    get = (await client_for(endpoint)).get
    if issubclass(endpoint.wire, MessagesWire):
        return ServerInfo(_window(await get(f"{endpoint.url}/v1/models/{quote(name, safe='')}")))
    if endpoint.name == "gemini" and endpoint.url.endswith("/openai"):
        # Only the provider's native API gives limits, and it expects the key in a different header.
        url = f"{endpoint.url.removesuffix('/openai')}/models/{quote(name.removeprefix('models/'), safe='')}"
        return ServerInfo(_window(await get(url, key_header="x-goog-api-key")))
    listed = _entry(await get(f"{endpoint.url}/models"), name)
    server = _LOCAL_SERVERS.get(str(listed.get("owned_by")), endpoint.name if endpoint.is_local else "")
    if window := _window(listed):
        return ServerInfo(window, server)
    root = endpoint.url.removesuffix("/v1")
    if server == "ollama":
        window = _window(_entry(await get(f"{root}/api/ps"), name))
    elif server == "lmstudio":
        window = _window(_entry(await get(f"{root}/api/v0/models"), name))
    elif server == "llama.cpp":
        window = _number(await get(f"{root}/props"), "default_generation_settings", "n_ctx")
    return ServerInfo(window, server)


def _entry(listing: Any, name: str) -> dict[str, Any]:
    rows = listing.get("data") or listing.get("models") if isinstance(listing, dict) else listing
    entries = [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
    # Ollama adds a tag to a bare name, and OpenRouter does not list a name's variants, such as `:nitro`.
    for wanted in (name, f"{name}:latest", name.partition(":")[0]):
        for entry in entries:
            if wanted in (entry.get("id"), entry.get("name")):
                return entry
    # llama.cpp answers to any name with its one model.
    return entries[0] if len(entries) == 1 and entries[0].get("owned_by") == "llamacpp" else {}


def _window(entry: Any) -> int | None:
    return next(filter(None, (_number(entry, *path) for path in _WINDOW_FIELDS)), None)


def _number(value: Any, *path: str) -> int | None:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if type(value) is int and value > 0 else None
