"""Fill a SQLite home with a long history: `python -m tests.benchmarks.seed 100000`, or `seed_home` from a benchmark.

One row of each kind is made through the ORM, and SQLite copies it. So this follows the models, and is quick.
"""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

MESSAGES_A_RUN = 10
LONG_RUN = "run_0long"
COMMON_WORD = "parser"
"""In every prompt. `ticket123` is in one."""

REPLY = "The `parse` function **drops** the last row:\n\n- it stops at `len(rows) - 1`\n- no test has two rows\n"
OUTPUT = "".join(f"{line}\tfor row in rows[:{line}]:\n" for line in range(1, 9))


def row_id(prefix, number):
    """Seeded ids sort by their number, and before any real one."""
    return f"{prefix}_{number:023x}"


RUN = row_id("run", 1)
ADMIN_PAGES = [
    "",
    *(f"runs/run/{query}" for query in ("", "?status__exact=failed", "?model=gpt-4.1", "?p=2", "add/")),
    *(f"runs/run/?q={word}" for word in (COMMON_WORD, "ticket2", RUN)),
    *(f"runs/run/{run}/{view}/" for run in (RUN, LONG_RUN) for view in ("change", "changes", "history")),
    *(f"conversations/conversation/{query}" for query in ("", f"?q={COMMON_WORD}", f"{LONG_RUN}/change/")),
    *(f"runs/approval/{query}" for query in ("", "?status__exact=denied", "?q=fetch", f"{row_id('appr', 1)}/change/")),
    *(f"runs/auditentry/{query}" for query in ("", "?decision__exact=denied", f"?q={RUN}", "?q=fetch")),
    *(f"recipes/job/{query}" for query in ("", "?status__exact=failed", "?q=nightly", f"{row_id('job', 1)}/change/")),
    *(f"runs/delivery/{query}" for query in ("", "?status__exact=failed")),
    *("runs/grant/", "runs/schedule/", "runs/workspace/", "recipes/recipe/", "mcp_gateway/server/"),
    *("conversations/price/", "harness_site/apikey/"),
]


def _id_sql(prefix):
    return f"printf('{prefix}_%023x', n)"


def _copy(model, where, numbers, **changes):
    """Copy the matching rows once for each `n` in the range, with some columns given by SQL expressions."""
    from django.db import connection

    table = model._meta.db_table
    columns = [f.column for f in model._meta.concrete_fields if f is not model._meta.auto_field]
    values = [changes.get(column, f'"{column}"') for column in columns]
    connection.connection.execute(
        f"WITH RECURSIVE numbers(n) AS (SELECT {numbers.start} UNION ALL SELECT n + 1 FROM numbers "
        f"WHERE n < {numbers.stop - 1}), first AS MATERIALIZED (SELECT * FROM {table} WHERE {where} ORDER BY id) "
        f"INSERT INTO {table} ({', '.join(map('{!r}'.format, columns))}) "
        f"SELECT {', '.join(values)} FROM numbers CROSS JOIN first"
    )


def _run(run_id, steps):
    from django.utils import timezone

    from conversations.history import history_append
    from conversations.messages import ToolCall, Turn, Usage
    from conversations.models import Conversation
    from harness_site.auth.caller import HOME_CALLER
    from runs.models import Run
    from runs.shapes import RunRequest

    prompt, now = f"Fix the {COMMON_WORD} for ticket0", timezone.now()
    turns = [Turn(role="user", content=prompt)]
    for step in range(1, steps + 1):
        spent = {"usage": Usage(4000, 150), "cost_usd": 0.002, "duration_ms": 900, "step": step}
        if step == steps:
            turns.append(Turn(role="assistant", content=REPLY, **spent))
        else:
            read = ToolCall(f"call_{step}", "read", '{"path": "parser.py"}')
            turns.append(Turn(role="assistant", content=REPLY * (step % 4 == 1), tool_calls=(read,), **spent))
            turns.append(Turn(role="tool", content=OUTPUT, call_id=read.id, step=step))
    Conversation.objects.create(id=run_id, title=prompt)
    history_append(run_id, run_id, turns)
    Run.objects.create(
        id=run_id,
        conversation_id=run_id,
        tenant="default",
        workspace="/srv/project",
        status="completed",
        stop_reason="finished",
        started_at=now,
        ended_at=now,
        model="gpt-4.1-mini",
        provider="openai",
        max_steps=500,
        max_cost_usd=5,
        steps=steps,
        own_usd=0.002 * steps,
        cost_status="available",
        prompt=prompt,
        output=REPLY,
        caller=HOME_CALLER,
        request=RunRequest(prompt=""),
    )


def _first_rows():
    from django.utils import timezone

    from harness_site.auth.caller import HOME_CALLER
    from recipes.models import Job
    from recipes.plans import Plan, Progress
    from runs.models import Approval, AuditEntry, DailySpend, Delivery

    run_id, now = row_id("run", 0), timezone.now()
    _run(LONG_RUN, 1000)
    _run(run_id, MESSAGES_A_RUN // 2)
    who = {"tenant": "default", "key": "home"}
    what = {"asked_by": run_id, "tool": "harness.bash", "tier": "dangerous", **who}
    AuditEntry.objects.create(created_at=now, decision="allowed", detail='{"command": "make test"}', **what)
    Approval.objects.create(
        id=row_id("appr", 0), status="approved", arguments={"command": "git push"}, expires_at=now, **what
    )
    Delivery.objects.create(id=row_id("hook", 0), run_id=run_id, status="delivered", body="{}", attempts=1)
    plan, progress = Plan.of_call("sql.query", {"sql": "SELECT 1"}), Progress(done=1, value=[{"1": 1}])
    Job.objects.create(
        id=row_id("job", 0),
        title="sql.query",
        status="completed",
        caller=HOME_CALLER,
        plan=plan,
        progress=progress,
        **who,
    )
    DailySpend.objects.bulk_create(
        DailySpend(day=now.date() - timedelta(days=ago), model=model, cost_usd=1 + ago % 5, tokens=10**6)
        for ago in range(1, 366)
        for model in ("gpt-4.1-mini", "gpt-4.1", "claude-sonnet-4-5")
    )


def seed(runs):
    """Bring the seeded runs up to this many, each with a conversation of 10 messages, an approval, an audit entry, a
    delivery and a job. `LONG_RUN` has 2,000 messages. Needs Django set up."""
    from conversations.models import Conversation, Message
    from harness_site.db import transaction
    from recipes.models import Job
    from runs.models import Approval, AuditEntry, Delivery, Run

    with transaction():
        if not (have := Run.objects.filter(id__range=(row_id("run", 0), row_id("run", 2**40))).count()):
            _first_rows()
        if not (new := range(max(have, 1), runs)):
            return
        first, run_id = repr(row_id("run", 0)), _id_sql("run")

        def numbered(column):
            return f"replace({column}, 'ticket0', 'ticket' || n)"

        used = f"strftime('%Y-%m-%d %H:%M:%S', updated_at, (n - {runs}) || ' minutes')"
        _copy(Conversation, f"id = {first}", new, id=run_id, title=numbered("title"), updated_at=used)
        _copy(Run, f"id = {first}", new, id=run_id, conversation_id=run_id, prompt=numbered("prompt"))
        _copy(Message, f"run_id = {first}", new, conversation_id=run_id, run_id=run_id, content=numbered("content"))
        _copy(AuditEntry, f"asked_by = {first}", new, asked_by=run_id)
        _copy(Approval, f"asked_by = {first}", new, id=_id_sql("appr"), asked_by=run_id)
        _copy(Delivery, f"run_id = {first}", new, id=_id_sql("hook"), run_id=run_id)
        _copy(Job, f"id = {row_id('job', 0)!r}", new, id=_id_sql("job"))


def seed_home(daemon, runs):
    """Seed a `tests.support.daemon.Daemon`'s home, best while it is stopped."""
    command = [sys.executable, "-m", "tests.benchmarks.seed", str(runs)]
    subprocess.run(command, env=daemon.env, cwd=Path(__file__).parents[2], check=True)


if __name__ == "__main__":
    import django

    if "HARNESS_HOME" not in os.environ:
        sys.exit("Set HARNESS_HOME to a folder that you can throw away.")
    os.environ["DJANGO_SETTINGS_MODULE"] = "harness_site.settings"
    django.setup()

    from harness_site.commands import database_prepare

    database_prepare()
    seed(int(sys.argv[1]))
