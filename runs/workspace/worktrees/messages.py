"""What Harness writes in its own commits, in a branch's name, and in a pull request."""

import re
import textwrap
import unicodedata

from harness_site.text import printable, shorten
from runs.shapes import Check

SUBJECT_CHARACTERS = 72
SLUG_CHARACTERS = 36
MAX_PART_CHARACTERS = 4_000
UNCOMMITTED_TRAILER = "Harness-Uncommitted: true"
UNCOMMITTED_MESSAGE = f"Save the changes that were uncommitted when the run began\n\n{UNCOMMITTED_TRAILER}\n"

_SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)[.!?:](\s+(?=[A-Z])|$)")
_LAST_SMALL_WORDS = re.compile(r"( (a|an|and|for|in|of|on|that|the|to|with))+$")
_PREAMBLE = re.compile(r"^(#+\s+|[-*>]\s+|(please|can you|could you),?\s+)+", re.IGNORECASE)


def subject_of(task: str) -> str:
    """The task's first sentence, cut between words."""
    line = next((line for line in printable(task.replace("\r", "")).split("\n") if any(map(str.isalnum, line))), "")
    sentence = " ".join(_SENTENCE_END.split(_PREAMBLE.sub("", line.strip())[:1000])[0].split())
    if len(sentence) > SUBJECT_CHARACTERS:
        sentence = sentence[: SUBJECT_CHARACTERS - 1].rsplit(" ", 1)[0].rstrip(",;") + "…"
    first, _, _ = sentence.partition(" ")
    return (sentence[0].upper() + sentence[1:] if first.isalpha() and first.islower() else sentence) or "Update files"


def slug_of(task: str) -> str:
    """The first words of the subject, for a branch's name. Empty if it has no Latin letters or digits."""
    letters = unicodedata.normalize("NFKD", subject_of(task)).encode("ascii", "ignore").decode()
    words = " ".join(re.findall("[a-z0-9]+", letters.lower().replace("'", "")))
    return _LAST_SMALL_WORDS.sub("", next(iter(textwrap.wrap(words, SLUG_CHARACTERS)), "")).replace(" ", "-")


def commit_message(*, task: str, answer: str, run_id: str) -> str:
    subject = subject_of(task)
    is_all_in_subject = task.strip().rstrip(".!?").lower() == subject.lower()
    parts = [subject, _wrapped(answer), "" if is_all_in_subject else _wrapped(f"Task: {task.strip()}")]
    return "\n\n".join([*filter(None, parts), f"Harness-Run: {run_id}\n"])


def pull_request_body(*, task: str, answer: str, check: Check | None, cost: str, run_id: str) -> str:
    rounds = "" if not check or check.rounds == 1 else f", in round {check.rounds}"
    parts = [
        f"## What was done\n\n{_fenced(_wrapped(answer))}",
        f"## Task\n\n{_fenced(_wrapped(task))}",
        f"## Check\n\nPassed{rounds}:\n\n{_fenced(_wrapped(check.command))}" if check else "## Check\n\nNot checked.",
        f"Harness run `{run_id}`. Cost: {cost}.",
    ]
    return "\n\n".join(filter(None, parts))


def _fenced(text: str) -> str:
    """As Markdown, a model's text could mention people, load images, or give GitLab commands in the user's name."""
    # GitLab treats a line that starts with a slash as a command.
    lines = (f" {line}" if line.startswith("/") else line for line in text.split("\n"))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([f"{fence}text", *lines, fence])


def _wrapped(text: str) -> str:
    lines = printable(shorten(text.replace("\r", "").strip(), MAX_PART_CHARACTERS)).split("\n")
    return "\n".join(
        line
        if line.startswith((" ", "\t", "|"))
        else textwrap.fill(line, SUBJECT_CHARACTERS, break_long_words=False, break_on_hyphens=False)
        for line in lines
    )
