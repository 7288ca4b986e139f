"""The file through which a keeper tells the daemon what a command changed. It outlasts a crash of either.

Its writer holds a lock on it. Each record is a tuple that starts with its kind:

    BEGIN   path, before, time          A file is about to change. Its old content has been kept.
    END     path, before, after, doubt, time of the first write and of the last
    MISSED  path, reason, existed       It changed, and cannot be put back.
    DELETED paths                       Ignored files that are gone.
    HEAD    git folder, reflog line     Git moved HEAD. Without a line, it changed a branch.
    KEPT    bytes for undo, for a diff  Since the last such record.
    CLOSED                              The record is whole.
"""

import fcntl
import marshal
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

BEGIN, END, MISSED, DELETED, HEAD, KEPT, CLOSED = "begin", "end", "missed", "deleted", "head", "kept", "closed"
MAX_BYTES = 128 * 1024 * 1024

Record = tuple[Any, ...]


class Writer:
    """Never raises. After a failure the log has no CLOSED record, which is how the daemon detects it."""

    def __init__(self, path: str) -> None:
        self.has_failed, self.opened_ns = True, 0
        self._room = MAX_BYTES
        self._file: BinaryIO | None = None
        with suppress(OSError):
            self._file = open(path, "ab", 0)  # noqa: SIM115
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self.has_failed, self.opened_ns = False, os.fstat(self._file.fileno()).st_ctime_ns

    def add(self, *record: Any) -> None:
        if self._file and not self.has_failed:
            data = marshal.dumps(tuple(tuple(each) if isinstance(each, tuple) else each for each in record))
            self._room -= len(data)
            try:
                self.has_failed = self._room < 0 or self._file.write(data) < len(data)
            except OSError:
                self.has_failed = True

    def close(self) -> None:
        self.add(CLOSED)
        if self._file:
            self._file.close()


def read(file: BinaryIO) -> Iterator[tuple[Record, int]]:
    """Each whole record from the file's position on, with the position after it."""
    while True:
        try:
            record = marshal.load(file)
        except (EOFError, ValueError, TypeError):
            return
        yield record, file.tell()
