"""Logs when a command ran, in one file for each folder that it can write. `links.py` reads them."""

import math
import os
import time
from contextlib import suppress

from .handler import Command, Handler


class Activity(Handler):
    name = "activity"

    def __init__(self, command: Command, spec: list[str]) -> None:
        super().__init__(command, spec)
        self._began = time.time()
        self._log(math.inf)

    def ended(self) -> None:
        self._log(time.time())

    def _log(self, end: float) -> None:
        for path in self.spec:
            with suppress(OSError), open(path, "ab", buffering=0) as log:  # A full disk stops no command.
                log.write(f"\n{os.getpid()} {self._began} {end}".encode())
