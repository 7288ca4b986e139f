"""Pages do the same work whatever the history, and a long transcript comes in pages."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.benchmarks.seed import ADMIN_PAGES, LONG_RUN, seed
from tests.support.needs import only_embedded

pytestmark = only_embedded  # The seed is written in SQLite's SQL.


@pytest.fixture
def visitor(db, client, django_user_model):
    client.force_login(django_user_model.objects.create(username="owner", is_staff=True, is_superuser=True))
    return client


def test_each_page_takes_a_fixed_number_of_queries(visitor):
    def count(page):
        with CaptureQueriesContext(connection) as queries:
            assert visitor.get(f"/admin/{page}").status_code == 200, page
        return sum(query["sql"].startswith("SELECT") for query in queries)

    seed(3)
    visitor.get(f"/admin/runs/run/{LONG_RUN}/history/")  # Django remembers a content type.
    few = {page: count(page) for page in ADMIN_PAGES}
    seed(12)
    assert {page: count(page) for page in ADMIN_PAGES} == few
    assert max(few.values()) <= 14, few


@pytest.mark.parametrize(("first", "link"), [("", "before"), ("?start=0", "start")])
def test_paging_through_a_long_run_shows_each_step_once_with_its_result(visitor, first, link):
    seed(1)
    steps, results, query = [], 0, first
    while query is not None:
        page = visitor.get(f"/admin/runs/run/{LONG_RUN}/change/{query}").text
        steps += re.findall(r"<footer>Step (\d+)", page)
        results += page.count('class="code output"')
        query = found[1] if (found := re.search(rf'href="(\?{link}=\d+)', page)) else None
    assert (sorted(map(int, steps)), results) == (list(range(1, 1001)), 999)
