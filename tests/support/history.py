"""Give a run a long history without running it for long."""

NUMBERS = "WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < %s)"


def history_lengthen(daemon, run_id, *, events, messages):
    """Append that many copies of the ended run's last event, and of its first message."""
    [(count,)] = daemon.sql("SELECT event_count FROM runs_run WHERE id = %s", run_id)
    daemon.sql(
        f"{NUMBERS} INSERT INTO runs_event (run_id, seq, type, data) "
        "SELECT run_id, seq + 1 + n, type, data FROM runs_event, numbers WHERE run_id = %s AND seq = %s",
        *(events, run_id, count - 1),
    )
    daemon.sql("UPDATE runs_run SET event_count = %s WHERE id = %s", count + events, run_id)
    columns = "conversation_id, run_id, role, content, details, created_at"
    daemon.sql(
        f"{NUMBERS} INSERT INTO conversations_message ({columns}) SELECT {columns} FROM conversations_message, numbers "
        "WHERE id = (SELECT MIN(id) FROM conversations_message WHERE run_id = %s)",
        *(messages, run_id),
    )
