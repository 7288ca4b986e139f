"""What a plugin can listen to. A receiver may be a plain or an async function."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

from django.db import connection
from django.db.transaction import on_commit
from django.dispatch import Signal

logger = logging.getLogger(__name__)

MAX_WAITING = 1000

tool_call_starting = Signal()
"""With `call`, `tool` and `arguments`, before consent is asked. A receiver refuses the call by raising `Forbidden`."""

run_ended = Signal()
"""With `run`, after its end has been committed."""

_thread = ThreadPoolExecutor(1, thread_name_prefix="signals")
_free_slots = threading.Semaphore(MAX_WAITING)


def run_ended_send(run: object) -> None:
    """In the transaction that ends the run. Receivers get a thread of their own, so a slow one delays no run."""

    def send() -> None:
        try:
            run_ended.send_robust(type(run), run=run)
        finally:
            _free_slots.release()
            connection.close()

    def queue() -> None:
        if _free_slots.acquire(blocking=False):
            _thread.submit(send)
        else:
            logger.warning("run_ended is not sent for %s: a plugin's receiver is %d runs behind.", run, MAX_WAITING)

    if run_ended.has_listeners():
        on_commit(queue)
