"""A command on a pseudo-terminal, answered as a person would."""

import os
import pty
import re
import select
import subprocess
import time


class Terminal:
    def __init__(self, command, **options):
        self._keyboard, screen = pty.openpty()
        self.process = subprocess.Popen(command, stdin=screen, stdout=screen, stderr=screen, **options)
        os.close(screen)
        self._unread = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    def expect(self, pattern, seconds=30):
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self._unread)):
            assert select.select([self._keyboard], [], [], max(0, deadline - time.monotonic()))[0], self._unread
            try:
                self._unread += os.read(self._keyboard, 65536).decode(errors="replace")
            except OSError:
                raise AssertionError(f"It ended before {pattern!r}: {self._unread}") from None
        self._unread = self._unread[found.end() :]
        return found

    def answer(self, pattern, line):
        self.expect(pattern)
        os.write(self._keyboard, f"{line}\n".encode())
