"""What `wh_call` answers, and how an answer is kept to a size that hosts show whole."""

from typing import Any

import msgspec

from harness_site.errors import HarnessError
from recipes import variables
from recipes.plans import Json, Progress
from recipes.wire import Requires
from runs import wire
from runs.tool import Result

ROOM_FOR_NOTES = 500
MAX_ERROR_BYTES = 4000


def refusal(error: HarnessError) -> Result:
    """For a call of which nothing has run."""
    return Result({"ok": False, "error": error_fit(msgspec.to_builtins(error.as_json()["error"]))}, failed=True)


def outcome(progress: Progress) -> Json:
    """Of a plan that has ended, whole."""
    told = {"ok": False, "error": progress.error} if progress.error else {"ok": True, "value": progress.value}
    return told | {"results": progress.results} if progress.results else told


def unfinished(job_id: str, requires: Requires | None) -> Result:
    wait = f'get the result with wh_cortex {{"op": "job.wait", "args": {{"id": "{job_id}"}}}}. Do not repeat the call.'
    if not requires:
        return Result({"ok": False, "jobId": job_id, "status": "pending", "next": f"The work goes on: {wait}"})
    ask = f"Only a person can allow this. Show them requires.adminUrl or requires.command, then {wait}"
    return Result({"ok": False, "jobId": job_id, "status": "requires_consent", "requires": requires, "next": ask})


def error_fit(error: Json) -> Json:
    """A long text keeps its start and its end, where a command reports how it went."""
    if wire.size(error) <= MAX_ERROR_BYTES:
        return error

    def shortened(value: Any, room: int) -> Any:
        if wire.size(value) <= room:
            return value
        text = variables.as_text(value)
        start, end = wire.head(text, room // 4), wire.head(text[::-1], room * 3 // 4)[::-1]
        return f"{start}\n[{len(text) - len(start) - len(end)} characters left out]\n{end}"

    rooms = {"body": 2500, "schema": 2500}
    return {name: shortened(value, rooms.get(name, 700)) for name, value in error.items()}


def fit(answer: Json, *, value_name: str, job_id: str, room: int = wire.MAX_RESULT_BYTES) -> Json:
    """The answer within `room` bytes. The value comes before the results, and `next` says how to read the rest."""
    if wire.size(answer) <= room:
        return answer
    kept = {name: item for name, item in answer.items() if name not in (value_name, "results")}
    left_out = []
    if (error := kept.get("error")) and (shorter := error_fit(error)) != error:
        kept["error"] = shorter
        left_out.append("error")
    room -= wire.size(kept) + ROOM_FOR_NOTES
    if value_name in answer:
        if wire.size(value := answer[value_name]) > room:
            return kept | page(value, value_name=value_name, job_id=job_id, room=room, others=answer.get("results", ()))
        kept[value_name], room = value, room - wire.size(value)
    results: Json = answer.get("results", {})
    room -= wire.size([f"results.{name}" for name in results])
    for name, result in results.items():
        if (size := wire.size({name: result})) > room:
            left_out.append(f"results.{name}")
        else:
            kept.setdefault("results", {})[name], room = result, room - size
    read = f'wh_cortex {{"op": "job.wait", "args": {{"id": "{job_id}", "part": "{left_out[0]}"}}}}' if left_out else ""
    return (
        kept | {"omitted": left_out, "next": f"Too large to show whole. Read each part with {read}"} if read else kept
    )


def page(
    value: Any, *, value_name: str, job_id: str, room: int, part: str = "", offset: int = 0, others: Any = ()
) -> Json:
    """A piece of the value's text, or of its JSON."""
    text, omitted = variables.as_text(value), [f"results.{name}" for name in others]
    piece = wire.head(text[offset : offset + room], room - wire.size(omitted))
    shown: Json = {value_name: piece} | ({"omitted": omitted} if omitted else {})
    if (end := offset + len(piece)) >= len(text):
        return shown
    more = msgspec.json.encode({"id": job_id, "offset": end} | ({"part": part} if part else {})).decode()
    kind = "text" if isinstance(value, str) else "JSON"
    rest = f'Read on with wh_cortex {{"op": "job.wait", "args": {more}}}; a large maxBytes gives it all at once.'
    return shown | {
        "truncated": True,
        "nextOffset": end,
        "next": f"This {kind} stops at {end} of {len(text)} characters. {rest}",
    }
