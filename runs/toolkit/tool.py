"""What a tool is, and what it is given when called. Free of Django, so that the proxy describes tools the same way."""

import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, TypeVar, get_type_hints

import msgspec

from harness_site.auth.caller import Caller, Scope
from harness_site.schemas import Schema, parser_for, schema_of
from harness_site.text import json_text, new_id

T = TypeVar("T")

HARNESS_APP = "harness"


class Tier(StrEnum):
    SAFE = "safe"
    """Runs, and is not audited."""
    CAUTION = "caution"
    """Runs, and is audited."""
    SENSITIVE = "sensitive"
    """Needs consent once for each key."""
    DANGEROUS = "dangerous"
    """Needs consent each time."""

    @property
    def rank(self) -> int:
        """Higher is stricter. As strings, tiers would compare by their spelling."""
        return list(Tier).index(self)


class Args(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The base of each tool's arguments."""


class Result(msgspec.Struct, frozen=True):
    """A tool returns this only to add blocks or to fail with output; otherwise it returns the value itself."""

    value: Any
    blocks: tuple[dict[str, Any], ...] = ()
    """MCP content blocks that follow the value: images, audio, resources, and text that the value lacks."""
    failed: bool = False
    """The tool ran and reports a failure, as with a non-zero exit."""

    @classmethod
    def of(cls, returned: Any) -> "Result":
        """Wrap a handler's return value."""
        return returned if isinstance(returned, cls) else cls(returned)

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else json_text(self.value)


class Ask(msgspec.Struct, frozen=True):
    """Why this one call needs a person's consent, whatever the tool's tier and grants."""

    reason: str
    grant: str = ""
    """The name under which an answer may be remembered. Without one, it is asked every time."""


_followers: dict[str, list[tuple[Context, "Call"]]] = {}


@contextmanager
def progress_followed(job_id: str, call: "Call") -> Iterator[None]:
    """Report a job's progress as this call's too, if this process works on the job."""
    followers = _followers.setdefault(job_id, [])
    followers.append(follower := (copy_context(), call))
    try:
        yield
    finally:
        followers[:] = [each for each in followers if each is not follower]
        if not followers:
            del _followers[job_id]


class Session:
    """What calls belong to: a run, a job or an MCP connection. Subclasses follow their calls' progress."""

    is_plan = False
    """No model reads the results and asks for more, so a tool returns its whole output."""

    def __init__(self, id: str = "") -> None:
        self.id = id or new_id("conn")
        self.exits = AsyncExitStack()
        """Closed when the session ends. A tool adds what must not outlive it."""
        self._state: dict[type, Any] = {}

    @property
    def job_id(self) -> str:
        """The job that the runs started here belong to, and are cancelled with."""
        return self.id if self.is_plan else ""

    def state(self, kind: type[T]) -> T:
        """This session's one instance of `kind`: how a tool keeps things between calls."""
        if kind not in self._state:
            self._state[kind] = kind()
        kept: T = self._state[kind]
        return kept

    async def write(self, function: Callable[[], T]) -> T:
        """Call ORM code in a transaction. A run or job first checks there that it still holds its lease."""
        from harness_site.db import db, transaction

        return await db(transaction()(function))

    def output(self, call: "Call", text: str) -> None:
        """Show more of a running call's output. Tools use `Call.output`, which masks secrets first."""

    def progressed(self, call: "Call", message: str, done: float, total: float | None) -> None:
        """Called when a server reports a call's progress."""
        for context, follower in _followers.get(self.id, ()):
            context.run(follower.session.progressed, follower, message, done, total)
        amount = f"{done:g}/{total:g}" if total else f"{done:g}"
        call.output(f"[{amount}] {message}".rstrip() + "\n")

    @asynccontextmanager
    async def awaiting_approval(self, call: "Call", approval_id: str) -> AsyncIterator[None]:
        """Wraps the wait for a person's answer. `ConsentDenied` is raised inside it if the answer is no."""
        yield

    @asynccontextmanager
    async def awaiting_work(self) -> AsyncIterator[None]:
        """A tool wraps its wait for another run or job in this, which frees the session's slot."""
        yield

    async def starting(self, call: "Call", tool: "Tool") -> None:
        """Called after the gate has allowed the call, just before its handler runs."""


@dataclass(frozen=True, slots=True)
class Call:
    caller: Caller
    session: Session
    id: str = field(default_factory=lambda: new_id("call"))
    """Unique in its session, and the same when a run or job repeats the call after a crash."""
    consent: Literal["ask", "wait", "raise", "deny"] = "ask"
    """When consent is needed: ask and wait, raise `ConsentNeeded` before anything is stored, or refuse.

    "wait" asks for a command that already runs, so the host must not be told to repeat the call.
    """
    max_wait_seconds: float | None = None
    """How long the host waits for an answer. A blocking tool returns before then, with the id to wait on."""
    output: Callable[[str], None] = field(default=lambda _: None, compare=False)
    """A tool calls this with output to show while it runs. The gate masks it, and passes it to the session."""

    def since(self, started: float, *, at_least_seconds: float = 0) -> "Call":
        """With `max_wait_seconds` reduced by the time since that `time.monotonic()`."""
        if self.max_wait_seconds is None:
            return self
        left = self.max_wait_seconds - (time.monotonic() - started)
        return replace(self, max_wait_seconds=max(left, at_least_seconds))


Handler = Callable[[Call, Any], Awaitable[Any]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Tool:
    name: str
    description: str
    schema: Schema
    parse: Callable[[Any], Any]
    """Turns JSON arguments into what the handler takes, or raises `Invalid`."""
    handler: Handler
    tier: Tier
    app: str = HARNESS_APP
    catalog_name: str = ""
    """What runs and `mcp_stdio` call it. Empty for a tool that they are not offered."""
    tags: tuple[str, ...] = ()
    scope: Scope = Scope.TOOLS_CALL
    read_only: bool = False
    """Changes nothing, so it runs in parallel with other calls and is repeated after a crash."""
    resumable: bool = False
    """Makes changes, but only once for each call id. So it also runs in parallel and is repeated after a crash."""
    deferred: bool = False
    """Out of a run's prompt until `find_tool` has found it."""
    workspace: bool = False
    """A workspace tool: `Caller.workspace_granted` is its consent."""
    must_ask: Callable[[Call, Any], Awaitable[Ask | None]] | None = None
    writes: Callable[[Any], Iterable[str]] | None = None
    """From its arguments, the files that it will change. The gate then records them for diff and undo."""
    is_plugin: bool = False
    returns_secret: bool = False
    """Not available to runs, since what a run reads is stored in its transcript and sent to its model's provider."""
    enabled: bool = True
    fingerprint: str = ""
    """Identifies the server behind the tool. A grant expires when it changes."""
    returns: Any = Any
    """The type of the handler's value."""

    @property
    def full_name(self) -> str:
        return f"{self.app}.{self.name}"

    @property
    def repeatable(self) -> bool:
        return self.read_only or self.resumable

    @cached_property
    def output_schema(self) -> Schema | None:
        is_struct = inspect.isclass(self.returns) and issubclass(self.returns, msgspec.Struct)
        return schema_of(self.returns, output=True) if is_struct and self.returns is not Result else None


def define(handler: Handler, *, catalog: bool = True, **options: Any) -> Tool:
    """Make a tool of `async def name(call: Call, args: SomeArgs)`. Its docstring is the description."""
    hints = get_type_hints(handler)
    name = options.pop("name", handler.__name__)
    description = options.pop("description", None) or " ".join((handler.__doc__ or "").split())
    return Tool(
        name=name,
        catalog_name=name if catalog else "",
        description=description,
        schema=schema_of(hints["args"]),
        parse=parser_for(hints["args"]),
        handler=handler,
        returns=hints["return"],
        **options,
    )
