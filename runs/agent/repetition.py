"""Detect a model that keeps repeating the same calls."""

import re
from collections import deque

from conversations.messages import ToolCall

WARN_AT = 5
STOP_AT = 10
LONGEST_CYCLE = 6


class Repetition:
    """Counts how often the latest calls have been repeated with the same arguments and the same results."""

    def __init__(self) -> None:
        self._calls: deque[int] = deque(maxlen=STOP_AT * LONGEST_CYCLE)
        self.rounds = 0

    def note(self, call: ToolCall, output: str) -> str:
        """The warning to add to this call's result, if any."""
        if _is_polling(call, output):
            self._calls.clear()
        self._calls.appendleft(hash((call.name, call.arguments, output)))
        self.rounds = max(map(self._rounds_of, range(1, LONGEST_CYCLE + 1)))
        if self.rounds < WARN_AT:
            return ""
        return (
            f"\n\n[You have repeated this {self.rounds} times with the same result. Try something else, "
            f"or say what blocks you. At {STOP_AT} the run is stopped.]"
        )

    def _rounds_of(self, length: int) -> int:
        matched = length
        while matched < len(self._calls) and self._calls[matched] == self._calls[matched - length]:
            matched += 1
        return matched // length


def _is_polling(call: ToolCall, output: str) -> bool:
    if call.name == "job_output":
        return "still run" in output[-2000:].lower()  # The output of an ended or unknown shell will not change.
    return call.name == "bash" and bool(re.search(r"\bsleep \d", call.arguments))
