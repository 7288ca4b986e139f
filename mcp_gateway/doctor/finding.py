from typing import Literal, NamedTuple


class Finding(NamedTuple):
    state: Literal["ok", "warn", "FAIL"]
    subject: str
    text: str
