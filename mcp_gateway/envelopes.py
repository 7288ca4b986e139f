"""What `wh_call` answers, and how an answer is kept to a size that hosts show whole."""

from typing import Any

import msgspec

from harness_site.errors import HarnessError
from harness_site.text import Json, json_text
from recipes import variables
from recipes.plans import Progress, is_plain_text
from recipes.shapes import Requires
from runs import shapes
from runs.toolkit.tool import Result

NOTE_BYTES = 500
MAX_ERROR_BYTES = 4000
"""When the answer has other parts too. Alone, an error may fill it."""


def refusal(error: HarnessError) -> Result:
    """For a call that failed before any step ran."""
    answer = _error_fit(msgspec.to_builtins(error.as_json()["error"]), shapes.MAX_RESULT_BYTES)
    return Result({"ok": False, "error": answer}, failed=True)


def outcome(progress: Progress) -> Json:
    """The uncut answer for a plan that has ended."""
    answer = {"ok": False, "error": progress.error} if progress.error else {"ok": True, "value": progress.value}
    if progress.results:
        answer["results"] = progress.results
    return answer | {"text": text} if (text := progress.text) else answer


def blocks_after(blocks: tuple[Json, ...]) -> tuple[Json, ...]:
    """The blocks that follow the envelope. Plain text is inside the envelope, and is cut and paged with it."""
    return tuple(block for block in blocks if not is_plain_text(block))


def unfinished(job_id: str, requires: Requires | None) -> Result:
    wait = f"get the result with {_wait(job_id)}. Do not repeat the call."
    if not requires:
        return Result({"ok": False, "jobId": job_id, "status": "pending", "next": f"The call is still running: {wait}"})
    ask = f"Only a person can allow this. Show them requires.adminUrl or requires.command, then {wait}"
    return Result({"ok": False, "jobId": job_id, "status": "requires_consent", "requires": requires, "next": ask})


def _error_fit(error: Json, max_bytes: int) -> Json:
    """A long text keeps its start and its end, where a command reports its outcome."""
    if shapes.size(error) <= max_bytes:
        return error

    def shortened(value: Any, share: int) -> Any:
        if shapes.size(value) <= share:
            return value
        text = variables.as_text(value)
        start, end = shapes.head(text, share // 4), shapes.head(text[::-1], share * 3 // 4)[::-1]
        return f"{start}\n[{len(text) - len(start) - len(end)} characters left out]\n{end}"

    shares = {"body": 2500, "schema": 2500}
    return {name: shortened(value, shares.get(name, 700)) for name, value in error.items()}


def fit(answer: Json, *, value_name: str, job_id: str, max_bytes: int = shapes.MAX_RESULT_BYTES) -> Json:
    """The answer within `max_bytes`. The value has priority over the results, and `next` says how to read the rest."""
    if shapes.size(answer) <= max_bytes:
        return answer
    kept = {name: item for name, item in answer.items() if name not in ("results", "text")}
    results: Json = answer.get("results", {})
    max_bytes -= NOTE_BYTES + shapes.size([f"results.{name}" for name in results])
    if error := kept.get("error"):
        kept["error"] = _error_fit(error, MAX_ERROR_BYTES)
    text_bytes = min(shapes.size(answer["text"]), max_bytes // 2) if "text" in answer else 0
    if value_name in kept and (excess := shapes.size(kept) + text_bytes - max_bytes) > 0:
        value = kept[value_name]
        kept |= page(value, value_name=value_name, job_id=job_id, max_bytes=shapes.size(value) - excess)
    max_bytes -= shapes.size(kept)
    omitted = ["error"] if kept.get("error") != error else []
    if text := answer.get("text"):
        kept["text"] = shapes.head(text, max(max_bytes, 0))
        max_bytes -= shapes.size(kept["text"])
        omitted += ["text"] if kept["text"] != text else []
    for name, result in results.items():
        if (size := shapes.size({name: result})) > max_bytes:
            omitted.append(f"results.{name}")
        else:
            kept.setdefault("results", {})[name] = result
            max_bytes -= size
    if omitted:
        kept["omitted"] = omitted
        kept.setdefault("next", f"Too large to show whole. Read each part with {_wait(job_id, part=omitted[0])}")
    return kept


def entries_that_fit(entries: list[Json], max_bytes: int) -> list[Json]:
    """The first entry is always included, so that paging makes progress."""
    return entries[: max(shapes.fitting(entries, max_bytes), 1)]


def page(value: Any, *, value_name: str, job_id: str, max_bytes: int, part: str = "", offset: int = 0) -> Json:
    """A piece of the value's text, or of its JSON."""
    text = variables.as_text(value)
    piece = shapes.head(text[offset:], max_bytes)
    if (end := offset + len(piece)) >= len(text):
        return {value_name: piece}
    note = (
        f"This {'text' if isinstance(value, str) else 'JSON'} stops at {end} of {len(text)} characters. Continue with "
        f"{_wait(job_id, part=part, offset=end)}; a large maxBytes gives it all at once."
    )
    return {value_name: piece, "truncated": True, "nextOffset": end, "next": note}


def _wait(job_id: str, **more: object) -> str:
    args = {"id": job_id} | {name: value for name, value in more.items() if value}
    return f"wh_cortex {json_text({'op': 'job.wait', 'args': args})}"
