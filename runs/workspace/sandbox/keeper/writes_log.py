"""The file through which a keeper tells the daemon what a command changed. It outlasts a crash of either.

Its writer holds a lock on it. Each record is a tuple that starts with its kind:

    BEGIN   path, before, time          A file is about to change. Its old content has been kept.
    END     path, before, after, doubt, time
    MISSED  path, reason, existed       It changed, and cannot be put back.
    HEAD    git folder, reflog line     Git moved HEAD. Without a line, it changed a branch or began a merge.
    KEPT    bytes for undo, for a diff  Since the last such record.
    CLOSED                              The record is whole.
"""

import fcntl
import marshal
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

BEGIN, END, MISSED, HEAD, KEPT, CLOSED = "begin", "end", "missed", "head", "kept", "closed"
MAX_BYTES = 128 * 1024 * 1024

Record = tuple[Any, ...]


class Writer:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self._room = MAX_BYTES

    @property
    def has_failed(self) -> bool:
        """It then stays without CLOSED, which is how the daemon knows."""
        return self._room < 0

    def add(self, *record: Any) -> None:
        data = marshal.dumps(tuple(tuple(each) if isinstance(each, tuple) else each for each in record))
        self._room -= len(data)
        try:
            if not self.has_failed and os.write(self._descriptor, data) < len(data):
                self._room = -1
        except OSError:
            self._room = -1

    def close(self) -> None:
        os.close(self._descriptor)


def read(file: BinaryIO) -> Iterator[tuple[Record, int]]:
    """Each whole record from the file's position on, with the position after it."""
    while True:
        try:
            record = marshal.load(file)
        except (EOFError, ValueError, TypeError):
            return
        yield record, file.tell()
