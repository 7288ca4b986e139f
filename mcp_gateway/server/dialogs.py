"""Show a run's question or a request for consent to the person, by elicitation, and wait on a run meanwhile.

Some hosts decline a dialog without showing it, so declining one of Harness's own decides nothing.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from harness_site.errors import HarnessError
from harness_site.text import Json, json_text, shorten
from mcp_gateway.server.connection import Client, Request, member
from runs import shapes
from runs.toolkit.forms import SERVER_QUESTION

PROGRESS_SECONDS = 2
SHOWN_ARGUMENT_BYTES = 2000
RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"


class Runs(Protocol):
    """The daemon's services, or its REST API."""

    async def wait(self, run_id: str, seconds: float, seen: str) -> shapes.RunStatus: ...
    async def answer(self, run_id: str, answers: dict[str, str]) -> None: ...
    async def decide(self, approval_id: str, allow: bool) -> None: ...


@dataclass(frozen=True)
class Dialog:
    key: str
    """The id of the question's call, or of the approval."""
    params: Json
    question: shapes.PendingInput | None = None
    decides: bool = False
    relay: Callable[[str, object], Awaitable[bool]] | None = None
    """For another server's question: takes the approval's id and the reply, and says whether the reply counts."""

    @property
    def input_requests(self) -> Json:
        return {self.key: {"method": "elicitation/create", "params": self.params}}

    async def apply(self, runs: Runs, reply: object) -> bool:
        """Act on the person's reply. False if there was none."""
        if self.relay:
            return await self.relay(self.key, reply)
        if member(reply, "action") != "accept":
            return False
        given = member(reply, "content")
        with suppress(HarnessError):  # It was answered elsewhere first, or the answer is empty.
            if self.question:
                asked = enumerate(self.question.questions, 1)
                answers = {item.question: str(member(given, f"answer_{number}") or "") for number, item in asked}
                await runs.answer(self.question.run_id, answers)
            elif self.decides:
                await runs.decide(self.key, member(given, "allow") in (None, True))
            return True
        return False


class InputRequired(HarnessError):
    """Ends a stateless call. The client shows the dialog, and calls again with the reply."""

    def __init__(self, dialog: Dialog) -> None:
        super().__init__("The person's answer is needed.")
        self.result = {"resultType": "input_required", "inputRequests": dialog.input_requests}


def _form(message: str, fields: Json) -> Json:
    return {"message": message, "requestedSchema": {"type": "object", "properties": fields, "required": list(fields)}}


def _field(question: shapes.Question) -> Json:
    """Only strings, with or without choices: some hosts show nothing else."""
    options = [f"{option.label}: {option.description}".removesuffix(": ") for option in question.options]
    field: Json = {"type": "string", "title": question.question}
    if options:
        field["description"] = ("Any of: " if question.multi_select else "") + "; ".join(options)
    if options and not question.multi_select:
        field["enum"] = [option.label for option in question.options]
    return field


def question_dialog(question: shapes.PendingInput, client: Client) -> Dialog | None:
    fields = {f"answer_{number}": _field(item) for number, item in enumerate(question.questions, 1)}
    message = "Harness's agent asks: " + " ".join(item.question for item in question.questions)
    return Dialog(question.call_id, _form(message, fields), question) if client.shows_forms else None


def approval_dialog(
    approval: shapes.ApprovalView,
    client: Client,
    *,
    stateless: bool,
    relay: Callable[[str, object], Awaitable[bool]] | None = None,
) -> Dialog | None:
    """With `relay`, another server's question is shown as that server wrote it."""
    arguments = approval.arguments
    shown_whole = isinstance(arguments, dict) and shapes.size(arguments) <= SHOWN_ARGUMENT_BYTES
    if approval.tool == SERVER_QUESTION:
        if relay and arguments and (client.opens_urls if "url" in arguments else client.shows_forms):
            id = {"elicitationId": approval.id} if "url" in arguments and not stateless else {}
            return Dialog(approval.id, arguments | id | {"message": approval.reason}, relay=relay)
    elif approval.can_answer and shown_whole and client.shows_forms:
        message = f"{approval.reason}\n\n{approval.tool} {json_text(arguments)}"
        return Dialog(approval.id, _form(message, {"allow": {"type": "boolean", "title": "Allow"}}), decides=True)
    if client.opens_urls:
        link = {"mode": "url", "message": f"{approval.reason} Answer in Harness's admin.", "url": approval.admin_url}
        return Dialog(approval.id, link if stateless else link | {"elicitationId": approval.id})
    message = f"{approval.reason}\n\nAnswer in Harness's admin, at {approval.admin_url}, or run: {approval.command}"
    return Dialog(approval.id, _form(message, {})) if client.shows_forms else None


def run_dialog(status: shapes.RunStatus, request: Request) -> Dialog | None:
    if status.approval:
        return approval_dialog(status.approval, request.client, stateless=request.stateless)
    return question_dialog(status.question, request.client) if status.question else None


def show(request: Request, dialog: Dialog, runs: Runs) -> asyncio.Task[bool] | None:
    """A task that returns whether the person answered. None if the dialog cannot be shown, or already was.

    An answer counts even if it comes after the call has returned.
    """
    connection = request.connection

    async def ask() -> bool:
        if request.stateless:
            replies = request.params["inputResponses"]
        else:
            connection.dialogs_shown.add(dialog.key)
            related = {RELATED_TASK_KEY: {"taskId": request.params.get("taskId")}}
            meta = {"_meta": related} if request.method == "tasks/result" else {}
            replies = {dialog.key: await request.ask("elicitation/create", dialog.params | meta)}
        return await dialog.apply(runs, member(replies, dialog.key))

    if request.stateless:
        if not member(request.params.get("inputResponses"), dialog.key):
            raise InputRequired(dialog)
    elif not request.channel.send or (dialog.key in connection.dialogs_shown and dialog.key not in connection.tasks):
        return None
    return connection.start(dialog.key, ask)


async def follow(request: Request, runs: Runs, run_id: str, seconds: float, seen: str = "") -> shapes.RunStatus:
    """Wait for a run, with progress and dialogs for a client that supports them."""
    deadline = time.monotonic() + seconds

    async def wait(seen: str) -> shapes.RunStatus:
        pause = 0 if request.progress_token is not None else seconds
        while True:
            left = max(deadline - time.monotonic(), 0)
            status = await runs.wait(run_id, min(left, pause, shapes.MAX_WAIT_SECONDS), seen)
            if not status.timed_out or time.monotonic() >= deadline:
                return status
            request.progress(summary(status))
            pause = pause or PROGRESS_SECONDS

    status = await wait(seen)
    while not status.timed_out and (dialog := run_dialog(status, request)):
        if not (answered := show(request, dialog, runs)):
            break
        next_status = asyncio.create_task(wait(dialog.key))
        try:
            either: list[asyncio.Future[Any]] = [answered, next_status]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not next_status.done() and (answered.cancelled() or not answered.result()):
                # It may have been answered elsewhere just now.
                return await runs.wait(run_id, 0, "")
            status = await next_status
        finally:
            next_status.cancel()
        if status.timed_out and status.awaited:  # The dialog may never have appeared, so tell the model what is asked.
            return await runs.wait(run_id, 0, "")
        request.connection.stop(dialog.key)
    return status


def summary(status: shapes.RunStatus) -> str:
    """One line about a run's state."""
    if status.approval:
        return f"Waiting for approval: {status.approval.admin_url}"
    if status.question:
        return f"Waiting for an answer: {status.question.questions[0].question} {status.admin_url}"
    said = status.error or next((said.content for said in status.messages[::-1] if said.role == "assistant"), "")
    cost = f", ${status.cost_usd:.4f}" if status.cost_usd else ""
    return f"{status.status.capitalize()}{cost}. {shorten(' '.join(said.split()), 200)}".strip()
