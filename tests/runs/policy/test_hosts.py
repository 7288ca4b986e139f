from importlib import import_module

import pytest
from django.db import connection
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_site.auth.caller import HOME_CALLER, Permissions, owner
from harness_site.errors import Forbidden, Invalid
from runs.models import Schedule
from runs.policy.hosts import Destination, entry_parse, host_allow, webhook_host_check
from runs.shapes import RunRequest
from runs.workspace.sandbox.keeper.network_names import Names

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("typed", "entry"),
    [
        (" Example.COM. ", "example.com"),
        ("https://me:pw@example.com/a?b", "example.com"),
        ("http://example.com:8080", "example.com:8080"),
        ("*.Example.com:22", "*.example.com:22"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("5432", "localhost:5432"),
        ("127.0.0.1:5432", "localhost:5432"),
        ("0x7f.1:5432", "localhost:5432"),
        ("[::ffff:127.0.0.1]:5432", "localhost:5432"),
        ("http://app.localhost", "localhost:80"),
        ("2001:db8::1", "[2001:db8::1]"),
    ],
)
def test_each_way_to_write_a_host_gives_one_entry(typed, entry):
    assert entry_parse(typed) == entry


@pytest.mark.parametrize(
    "typed", ["", "*", "a b", "a/b", "a:0", "a:70000", "*.10.0.0.1", "-x", "a;b", "ftp://a", "a\nb"]
)
def test_an_invalid_host_is_refused(typed):
    with pytest.raises(Invalid):
        entry_parse(typed)


@pytest.mark.parametrize(
    ("entry", "host", "port", "is_covered"),
    [
        ("example.com", "example.com", 22, True),
        ("example.com", "www.example.com", 443, False),
        ("example.com:22", "example.com", 443, False),
        ("*.example.com", "a.b.example.com", 443, True),
        ("*.example.com", "badexample.com", 443, False),
        ("*.example.com:22", "a.example.com", 443, False),
        ("localhost:80", "127.0.0.1", 8080, False),
    ],
)
def test_an_entry_covers_only_what_it_names(entry, host, port, is_covered):
    assert Destination.of(host, port).is_covered_by(entry) is is_covered


@QUICK
@given(st.text("aZ0x19.:[]*-_%/ü", max_size=16), st.integers(1, 65535))
def test_the_entry_that_a_person_is_shown_covers_its_destination(host, port):
    try:
        destination = Destination.of(host, port)
    except Invalid:
        return
    assert destination.is_covered_by(entry_parse(destination.entry))


@QUICK
@given(st.binary(max_size=40) | st.binary(max_size=20).map(lambda rest: bytes(12) + b"\1a" + rest))
def test_the_sandboxs_dns_server_answers_with_the_querys_id_or_not_at_all(query):
    assert Names(None).answer(query)[:2] in (b"", query[:2])


def test_a_run_sends_a_webhook_only_to_a_host_that_is_allowed_for_its_workspace(db):
    run = HOME_CALLER.replace(lineage=("run_1",), workspace="/code/shop")
    host_allow(caller=owner(), host="hooks.example", workspace="/code/sh")
    with pytest.raises(Forbidden, match=r"network allow hooks\.example"):
        webhook_host_check(run, "https://hooks.example/a")
    webhook_host_check(HOME_CALLER, "https://hooks.example/a")
    webhook_host_check(run.replace(workspace="/code/sh/web"), "https://hooks.example/a")


def test_a_schedule_of_1_0_0_gets_the_new_default_and_keeps_its_other_permissions(db):
    stored = Permissions(approval="all", network="allow")
    request = RunRequest(prompt='Say ,"network":"allow"}', permissions=stored)
    schedule = Schedule.objects.create(id="s", caller=HOME_CALLER.replace(permissions=stored), request=request)
    with connection.cursor() as cursor:
        for statement in import_module("runs.migrations.0006_network_default").Migration.operations[0].sql:
            cursor.execute(statement)
    schedule.refresh_from_db()
    assert schedule.request.permissions == schedule.caller.permissions == Permissions(approval="all", network="ask")
    assert schedule.request.prompt == request.prompt
