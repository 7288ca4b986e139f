"""What a provider's error says, in any of the shapes in use, and what kind of failure that is."""

import re
from contextlib import suppress
from typing import Any, Literal

from harness_site.errors import HarnessError
from harness_site.text import json_decode, json_text


def _any_of(*patterns: str) -> str:
    """Not compiled here: that would slow every start, and only a failure needs it."""
    return "(?i)" + "|".join(patterns)


_OVERFLOW = _any_of(
    r"context[ _](length|window|size|limit)",
    r"(prompt|input) is too long",
    r"maximum (prompt|model) length",
    r"input token count",
    r"range of input length",
    r"model token limit",
    r"reduce the length",
    r"too many tokens",
)
# OpenAI and Groq report this for a request that exceeds the account's per-minute limit, so retrying cannot help.
_TOO_LARGE = _any_of(r"request[ _]too[ _]large")
_TOKEN_LIMIT = _any_of(
    r"(?:maximum (?:context|prompt|model) length (?:is|of)|context (?:size|length) (?:is only |of only |of )?\(?"
    r"|tokens allowed \(|\blimit:?|\d (?:tokens )?>) ?(\d{4,8})\b(?! ?(?:\+|bytes))"
)
_POLICY_CODE = _any_of(r"policy|content_filter|invalid_prompt|moderation")
_POLICY_MESSAGE = _any_of(r"content filter|was flagged")
_NO_CREDIT = _any_of(r"insufficient_quota", r"credit[ _]balance", r"billing_(error|not_active|hard_limit)")
_BAD_CALL = _any_of(
    r"tool_use_failed|output_parse_failed",  # Groq
    r"malformed_function_call",  # Gemini
    r"error parsing tool call|tool call parsing failed",  # Ollama
    r"failed to parse (tool call|input at pos)",  # llama.cpp
)
# An error inside a stream has no status. With one of these codes it is the request's fault, and otherwise an outage.
_PERMANENT_CODE = _any_of(r"invalid|image|mismatch|permission|authentication|not_found")


class Failure(Exception):
    """One attempt's failure, in the provider's words. It may quote the key, so it never leaves this package."""

    def __init__(
        self,
        kind: Literal["refused", "unreachable", "broken"],
        message: str,
        *,
        status: int = 0,
        code: str = "",
        retry_after: float = 0,
    ) -> None:
        super().__init__(message)
        self.kind, self.message, self.status, self.code, self.retry_after = kind, message, status, code, retry_after
        self.generation = ""
        """The model's output, if the provider rejected it and quoted it in the error."""

    @classmethod
    def filtered(cls, explanation: str | None = None) -> "Failure":
        message = f"its content filter stopped the reply{f' ({explanation})' if explanation else ''}"
        return cls("refused", message, status=200, code="content_filter")

    @classmethod
    def of(cls, body: Any, status: int = 0, retry_after: float = 0) -> "Failure":
        """From an error's JSON."""
        error = body[0] if isinstance(body, list) and body else body
        error = error.get("error") or error if isinstance(error, dict) else error
        if not isinstance(error, dict):
            return cls("refused" if status else "broken", str(error), status=status, retry_after=retry_after)
        code = f"{error.get('type') or ''} {error.get('code') or ''}"
        message = str(error.get("message") or error.get("detail") or json_text(error))
        # OpenRouter says only "Provider returned error", and quotes that provider's own error here.
        if isinstance(metadata := error.get("metadata"), dict) and (raw := metadata.get("raw")):
            with suppress(HarnessError):
                raw = json_decode(raw) if isinstance(raw, str) else raw
            inner = cls.of(raw)
            code, message = f"{code} {inner.code}", f"{message}: {inner.message}"
        if not status:
            status = error["code"] if isinstance(error.get("code"), int) else _status_of(code)
        failure = cls("refused", message, status=status, code=code, retry_after=retry_after)
        failure.generation = str(error.get("failed_generation") or "")
        return failure

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, f"{self.code} {self.message}"))

    @property
    def is_overflow(self) -> bool:
        # Rate limit errors also mention too many tokens.
        return self.status == 413 or self.mentions(_TOO_LARGE) or (self.status != 429 and self.mentions(_OVERFLOW))

    @property
    def token_limit(self) -> int | None:
        """The maximum request size that an overflow error states."""
        found = re.search(_TOKEN_LIMIT, self.message)
        return int(found[1]) if found else None

    @property
    def is_policy_refusal(self) -> bool:
        return bool(re.search(_POLICY_CODE, self.code) or re.search(_POLICY_MESSAGE, self.message))

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or self.mentions(_NO_CREDIT)

    @property
    def is_bad_call(self) -> bool:
        """The provider could not read the tool call that the model wrote."""
        return self.mentions(_BAD_CALL)

    @property
    def is_bad_request(self) -> bool:
        return self.status in (400, 413, 415, 422)

    @property
    def is_temporary(self) -> bool:
        if self.is_policy_refusal or self.is_out_of_credit:
            return False
        return self.kind != "refused" or self.status in (408, 409, 429) or self.status >= 500


def _status_of(code: str) -> int:
    if "rate_limit" in code:
        return 429
    return 400 if re.search(_PERMANENT_CODE, code) or re.search(_POLICY_CODE, code) else 503
