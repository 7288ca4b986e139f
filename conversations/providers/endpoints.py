"""The places that serve models. A new compatible one is a row here."""

import os
from typing import Literal

import msgspec


class Endpoint(msgspec.Struct, frozen=True):
    name: str
    default_url: str
    wire: Literal["chat", "responses", "messages"] = "chat"
    usual_model: str = ""
    price_list: str = ""
    """Its id in `genai-prices`, where that is not its name."""
    prefix: str = ""
    """Of its variables, where that is not its name."""
    is_local: bool = False

    @property
    def key_variable(self) -> str:
        return f"{self.prefix or self.name.upper()}_API_KEY"

    @property
    def url_variable(self) -> str:
        return f"{self.prefix or self.name.upper()}_BASE_URL"

    @property
    def key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    @property
    def url(self) -> str:
        return os.environ.get(self.url_variable, "").strip().rstrip("/") or self.default_url

    @property
    def is_moved(self) -> bool:
        return bool(os.environ.get(self.url_variable, "").strip())

    @property
    def is_configured(self) -> bool:
        return bool(self.key) or self.is_moved or self.is_local


OPENAI = Endpoint("openai", "https://api.openai.com/v1", "responses", "gpt-4.1-mini")
# What `openai` means once OPENAI_BASE_URL is set: every compatible server speaks Chat Completions.
COMPATIBLE = msgspec.structs.replace(OPENAI, wire="chat")
ANTHROPIC = Endpoint("anthropic", "https://api.anthropic.com", "messages", "claude-sonnet-5-6")
FAKE = Endpoint("fake", "", is_local=True)

ENDPOINTS = {
    endpoint.name: endpoint
    for endpoint in (
        OPENAI,
        ANTHROPIC,
        Endpoint("openai-responses", OPENAI.default_url, "responses", price_list="openai", prefix="OPENAI"),
        Endpoint("deepseek", "https://api.deepseek.com", usual_model="deepseek-v4-pro"),
        Endpoint("groq", "https://api.groq.com/openai/v1", usual_model="openai/gpt-oss-120b"),
        Endpoint("xai", "https://api.x.ai/v1", price_list="x-ai"),
        Endpoint("openrouter", "https://openrouter.ai/api/v1"),
        Endpoint("gemini", "https://generativelanguage.googleapis.com/v1beta/openai", price_list="google"),
        Endpoint("ollama", "http://127.0.0.1:11434/v1", is_local=True),
        Endpoint("lmstudio", "http://127.0.0.1:1234/v1", is_local=True),
    )
}
