"""What each provider of plans is given, and what it answers."""

import re
from dataclasses import dataclass
from typing import Literal

from harness_site.auth.caller import Caller
from recipes.plans import Plan
from runs.toolkit.tool import Tier, Tool

_POLITE_START = re.compile(
    r"(?:(?:please|(?:can|could|would|will) you|i(?: want| need|'d like| would like) to),? +)*", re.I
)
_QUOTES = {'"': '"', "'": "'", "`": "`", "\u201c": "\u201d", "\u2018": "\u2019"}


@dataclass(frozen=True)
class Intent:
    text: str
    caller: Caller
    app: str
    """The bundleId to which it is restricted, if any."""
    tools: list[Tool]
    """The tools that the plan may use."""
    max_seconds: float
    """How long a model may take."""

    @property
    def request(self) -> str:
        """The text without a leading "please" or "can you"."""
        text = self.text.strip()
        return _POLITE_START.sub("", text, count=1)


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    provider: Literal["recipe", "heuristic", "cortex", "compiler"]
    confidence: float
    cached: bool = False


def may_be_guessed(tool: Tool) -> bool:
    """Whether a wrong guess is harmless. `fetch` sends its URL to a third party, and some tools work only in a run."""
    return tool.read_only and tool.tier is not Tier.DANGEROUS and not {"agent", "tools"} & set(tool.tags)


def unquoted(text: str) -> str:
    closing = _QUOTES.get(text[:1])
    return text[1:-1] if closing and len(text) > 2 and text.find(closing, 1) == len(text) - 1 else text
