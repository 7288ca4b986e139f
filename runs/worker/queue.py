"""Scaled out, put work in Procrastinate's queues. Its jobs are called entries here, unlike recipes' jobs."""

import hashlib

import psycopg
from django.db import OperationalError
from procrastinate.contrib.django import app
from procrastinate.exceptions import ConnectorException

from runs.models import Leased


def task_name(kind: type[Leased]) -> str:
    return f"execute {kind._meta.label}"


def queue_name(kind: type[Leased], caller_name: str, folder_mark: str | None) -> str:
    """Each caller has a queue for each folder, so that a worker can choose whose work it takes, and where."""
    # At most 40 characters: Procrastinate adds 23 to name a NOTIFY channel, and PostgreSQL allows 63.
    return f"{kind._meta.label} {hashlib.sha256(ascii((caller_name, folder_mark)).encode()).hexdigest()[:20]}"


def entry_add(work: Leased) -> int:
    """ORM code. The entry is committed with the caller's transaction, and can be fetched from `work.due_at` on."""
    queue = queue_name(type(work), work.caller_name, work.folder_mark)
    try:
        return app.configure_task(task_name(type(work)), queue=queue, schedule_at=work.due_at).defer(id=work.id)
    except ConnectorException as error:
        if isinstance(error.__cause__, psycopg.OperationalError | psycopg.InterfaceError | psycopg.InternalError):
            raise OperationalError(error.__cause__) from error  # An outage, as Django's own queries report one.
        raise
