"""A power cut must not lose the record that a call began, or the call would be repeated."""

from tests.support.model_server import call, say
from tests.support.needs import only_embedded

# At each sync of the log, this notes whether the call is recorded as begun, and whether it has had its effect.
WATCHER = """
import os, sqlite3
from contextlib import closing

def fsync(descriptor, real=os.fsync):
    real(descriptor)
    if os.path.exists({log!r}) and os.path.samestat(os.fstat(descriptor), os.stat({log!r})):
        with closing(sqlite3.connect({log!r}.removesuffix("-wal"))) as database, open({notes!r}, "a") as notes:
            [(begun,)] = database.execute("SELECT json_array_length(progress, '$.begun') FROM runs_run")
            print(begun, os.path.exists({effect!r}), file=notes)

os.fsync = fsync
"""


@only_embedded
def test_only_a_call_that_changes_something_waits_until_its_start_is_on_the_disk(new_daemon, model, tmp_path):
    daemon, notes = new_daemon(PYTHONPATH=tmp_path), tmp_path / "notes"
    paths = {"log": daemon.home / "db.sqlite3-wal", "notes": notes, "effect": daemon.workspace / "made"}
    (tmp_path / "sitecustomize.py").write_text(WATCHER.format(**{name: str(path) for name, path in paths.items()}))
    daemon.start().run(model.script(call("ls"), call("write", path="made", content="x"), say("Done.")))

    assert notes.read_text() == "1 False\n"
