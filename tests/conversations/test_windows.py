"""Where a model's window comes from, and which models are local."""

import pytest

from conversations.messages import Usage
from conversations.models import Price
from conversations.prices import HOSTED_CONTEXT_WINDOW, LOCAL_CONTEXT_WINDOW, pricing_get
from conversations.providers import model_resolve
from harness_site.config import config
from harness_site.db import db

pytestmark = [pytest.mark.anyio, pytest.mark.django_db(transaction=True)]


def listing(*entries):
    return {"/v1/models": {"object": "list", "data": list(entries)}}


OLLAMA = listing({"id": "m:latest", "owned_by": "library"})
LOADED = {"/api/ps": {"models": [{"name": "m:latest", "context_length": 9000}]}}
LM_STUDIO = {"/api/v0/models": {"data": [{"id": "m", "max_context_length": 131072, "loaded_context_length": 9000}]}}
LLAMA = {"id": "file.gguf", "owned_by": "llamacpp"}


@pytest.mark.parametrize(
    ("name", "pages", "is_local"),
    [
        ("", listing(LLAMA | {"meta": {"n_ctx": 9000, "n_ctx_train": 131072}}), True),
        ("m", listing(LLAMA) | {"/props": {"default_generation_settings": {"n_ctx": 9000}}}, True),
        (
            "a/m",
            listing({"id": "n", "max_model_len": 5}, {"id": "a/m", "owned_by": "vllm", "max_model_len": 9000}),
            True,
        ),
        ("ollama/m", LOADED, True),
        ("m", OLLAMA | LOADED, True),
        ("lmstudio/m", LM_STUDIO, True),
        ("openrouter/a/m:nitro", listing({"id": "a/m", "context_length": 9000}), False),
        ("groq/m", listing({"id": "m", "context_window": 9000}), False),
        ("claude-next", {"/v1/models/claude-next": {"max_input_tokens": 9000, "max_tokens": 64000}}, False),
    ],
)
async def test_the_window_is_the_one_that_the_server_gives(served, monkeypatch, name, pages, is_local):
    monkeypatch.setenv("OPENAI_API_KEY", "placeholder")
    served.pages.update(pages)
    pricing = await pricing_get(model_resolve(name))
    assert (pricing.context_window, pricing.counted(Usage(1000, 10)) == 0) == (9000, is_local)


async def test_gemini_is_asked_at_its_own_api_with_its_own_header(served, monkeypatch):
    monkeypatch.setenv("GEMINI_BASE_URL", f"{served.anthropic_url}/v1beta/openai")
    monkeypatch.setenv("GEMINI_API_KEY", "the-key")
    served.pages["/v1beta/models/gemini-2.5-pro"] = {"inputTokenLimit": 1048576}
    assert (await pricing_get(model_resolve("gemini/gemini-2.5-pro"))).context_window == 1048576
    assert (served.asked[-1][1]["x-goog-api-key"], served.asked[-1][1]["Authorization"]) == ("the-key", None)


@pytest.mark.parametrize("page", [None, [1], "text", {"data": 5}, {"data": [{"id": "m", "context_length": "many"}]}])
async def test_where_the_server_does_not_say_a_hosted_model_has_a_large_window(served, page):
    served.pages["/v1/models"] = page
    assert (await pricing_get(model_resolve("openrouter/m"))).context_window == HOSTED_CONTEXT_WINDOW
    assert (await pricing_get(model_resolve("ollama/m"))).context_window == LOCAL_CONTEXT_WINDOW


async def test_a_window_is_used_as_soon_as_ollama_has_loaded_the_model(served):
    assert (await pricing_get(model_resolve("ollama/m"))).context_window == LOCAL_CONTEXT_WINDOW
    served.pages.update(LOADED)
    assert (await pricing_get(model_resolve("ollama/m"))).context_window == 9000


@pytest.mark.parametrize(
    ("name", "pages", "own", "window"),
    [("", {}, None, 7000), ("ollama/n", {}, None, 32768), ("", LOADED, None, 9000), ("", LOADED, 5000, 5000)],
    ids=["the setting", "not for another model", "the server before it", "the owner before both"],
)
async def test_the_setting_is_the_default_models_window_unless_the_owner_or_the_server_gives_one(
    served, monkeypatch, name, pages, own, window
):
    monkeypatch.setattr(config, "model", "ollama/m")
    monkeypatch.setattr(config, "context_window", 7000)
    served.pages.update(pages)
    await db(Price.objects.create, model="ollama/m", context_window=own)
    assert (await pricing_get(model_resolve(name))).context_window == window


@pytest.mark.parametrize(
    ("name", "key", "is_free"),
    [
        ("m", "", True),
        ("m", "a-gateways-key", False),
        ("google/gemma-4-31b-it", "a-hosts-key", False),
        ("xai/m", "", False),
        ("ollama/m:120b-cloud", "", False),
    ],
)
async def test_a_model_with_no_price_counts_toward_the_caps_unless_it_is_local(served, monkeypatch, name, key, is_free):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    pricing = await pricing_get(model_resolve(name))
    assert (pricing.cost(Usage(1_000_000)), pricing.counted(Usage(1_000_000))) == (None, 0 if is_free else 15)
