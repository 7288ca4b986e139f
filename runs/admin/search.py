"""Lists of runs and conversations, filtered by a search of their messages."""

from typing import Any

from django.db.models import Case, When
from django.http import HttpRequest

from conversations.models import Message
from conversations.search import matching_ids

MAX_SEARCH_CHARACTERS = 200
BATCH = 500
MAX_PAGE = 40


def rows_matching(
    request: HttpRequest, rows: Any, term: str, *, field: str, per_page: int
) -> tuple[Any, dict[str, int]]:
    """The matching rows, latest match first, and each row's matching message.

    Returns up to one row past the requested page. `field` is the message column that refers to the row.
    """
    page = request.GET.get("p", "")
    wanted = per_page * (min(int(page), MAX_PAGE) if page.isdecimal() and len(page) < 9 else 1) + 1
    latest: dict[str, int] = {}
    before = None
    while len(latest) < wanted:
        if not (ids := matching_ids(query=term[:MAX_SEARCH_CHARACTERS], tenant=None, limit=BATCH, before=before)):
            break
        newest = dict(Message.objects.filter(id__in=ids).order_by("id").values_list(field, "id"))
        listed = rows.filter(id__in=newest.keys() - latest.keys()).order_by().values_list("id", flat=True)
        latest |= {id: newest[id] for id in listed}
        if len(ids) < BATCH:
            break
        before = ids[-1]
    found = [term, *sorted(latest, key=latest.__getitem__, reverse=True)[:wanted]]
    order = Case(*(When(id=id, then=place) for place, id in enumerate(found)))
    return rows.filter(id__in=found).order_by(order), latest
