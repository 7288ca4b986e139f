"""What a plan is, its progress, and how a recipe is written."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from harness_site.text import Json
from runs.toolkit.tool import Args

Consent = Literal["auto", "prompt", "deny"]


class Step(Args, omit_defaults=True):
    tool: str
    args: Json = {}
    result_key: str = msgspec.field(default="", name="resultKey")


class Definition(Args, kw_only=True):
    """A recipe, as its file and the API hold it."""

    name: str
    description: Annotated[str, Meta(max_length=2000)] = ""
    triggers: Annotated[list[Annotated[str, Meta(max_length=200)]], Meta(max_length=100)] = []
    params: Json = {}
    """Each parameter's default. One that is null must be given."""
    steps: list[Step]
    workspace: Annotated[str, Meta(max_length=4096, description="Where it works, unless a run names another.")] = ""


class Plan(Struct, kw_only=True, frozen=True, omit_defaults=True):
    steps: list[Step]
    params: Json = {}
    recipe: str = ""
    is_literal: bool = False
    """Its arguments have no variables, so a dollar sign is literal."""
    workspace: str = ""
    """Where the `harness` app's tools work: a path or a registered name. Default: the caller's."""

    @classmethod
    def of_call(cls, tool: str, args: Json, workspace: str = "") -> "Plan":
        return cls(steps=[Step(tool=tool, args=args)], is_literal=True, workspace=workspace)


class Outcome(Struct, frozen=True):
    """One step's result."""

    value: Any = None
    blocks: tuple[Json, ...] = ()


class Progress(Struct, kw_only=True, frozen=True, omit_defaults=True):
    done: int = 0
    """Steps that have succeeded."""
    has_begun: bool = False
    """The next step may have had its effect."""
    needs_folder: bool = False
    """The workspace still needs a person's approval."""
    value: Any = None
    """The latest step's value."""
    results: Json = {}
    blocks: tuple[Json, ...] = ()
    """Images and resources, of the last step and of each that has a `resultKey`."""
    error: Json | None = None
    secrets: tuple[str, ...] = ()
    """What has come from or gone to a vault."""

    @property
    def text(self) -> str:
        """What servers sent beside their structured values."""
        return "\n".join(block["text"] for block in self.blocks if is_plain_text(block))


def is_plain_text(block: Json) -> bool:
    return block["type"] == "text" and not block.get("annotations")
