"""What Harness writes in a commit that the agent did not make itself."""

import re
import textwrap

from harness_site.text import printable, shorten

SUBJECT_CHARACTERS = 72
MAX_PART_CHARACTERS = 4_000

_SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)[.!?:](\s+(?=[A-Z])|$)")
_PREAMBLE = re.compile(r"^(#+\s+|[-*>]\s+|(please|can you|could you),?\s+)+", re.IGNORECASE)


def subject_of(task: str) -> str:
    """The task's first sentence, cut between words."""
    line = next((line for line in printable(task.replace("\r", "")).split("\n") if any(map(str.isalnum, line))), "")
    sentence = " ".join(_SENTENCE_END.split(_PREAMBLE.sub("", line.strip())[:1000])[0].split())
    if len(sentence) > SUBJECT_CHARACTERS:
        sentence = sentence[: SUBJECT_CHARACTERS - 1].rsplit(" ", 1)[0].rstrip(",;") + "…"
    first, _, _ = sentence.partition(" ")
    return (sentence[0].upper() + sentence[1:] if first.isalpha() and first.islower() else sentence) or "Update files"


def commit_message(*, task: str, answer: str, run_id: str) -> str:
    subject = subject_of(task)
    is_all_in_subject = task.strip().rstrip(".!?").lower() == subject.lower()
    parts = [subject, _wrapped(answer), "" if is_all_in_subject else _wrapped(f"Task: {task.strip()}")]
    return "\n\n".join([*filter(None, parts), f"Harness-Run: {run_id}\n"])


def _wrapped(text: str) -> str:
    lines = printable(shorten(text.replace("\r", "").strip(), MAX_PART_CHARACTERS)).split("\n")
    return "\n".join(
        line
        if line.startswith((" ", "\t", "|"))
        else textwrap.fill(line, SUBJECT_CHARACTERS, break_long_words=False, break_on_hyphens=False)
        for line in lines
    )
