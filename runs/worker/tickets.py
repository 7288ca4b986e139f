"""Scaled out, a Procrastinate job tells the workers of each piece of due work."""

from django.db import OperationalError
from procrastinate.contrib.django import app as in_transaction
from procrastinate.exceptions import ConnectorException

from runs.models import Leased


def queue_of(kind: type[Leased]) -> str:
    return kind._meta.label_lower


def tickets_issue(kind: type[Leased], count: int) -> None:
    """ORM code. They are committed with the caller's transaction."""
    if count > 0:
        defer(queue_of(kind), queue_of(kind), count)


def defer(task: str, queue: str, count: int = 1) -> None:
    try:
        in_transaction.configure_task(task, queue=queue).batch_defer(*[{}] * count)
    except ConnectorException as error:
        raise OperationalError(str(error)) from error
