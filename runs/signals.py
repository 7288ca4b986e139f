"""What a plugin can listen to. A receiver may be a plain or an async function."""

from concurrent.futures import ThreadPoolExecutor

from django.db import connection
from django.db.transaction import on_commit
from django.dispatch import Signal

tool_call_starting = Signal()
"""With `call`, `tool` and `arguments`, before consent is asked. A receiver refuses the call by raising `Forbidden`."""

run_ended = Signal()
"""With `run`, after its end has been committed."""

_thread = ThreadPoolExecutor(1, thread_name_prefix="signals")


def run_ended_send(run: object) -> None:
    """In the transaction that ends the run. Receivers get a thread of their own, so a slow one delays no run."""

    def send() -> None:
        try:
            run_ended.send_robust(type(run), run=run)
        finally:
            connection.close()

    if run_ended.has_listeners():
        on_commit(lambda: _thread.submit(send))
