"""A backup of a live home, and what a restore will and will not do."""

import sqlite3
import zipfile
from contextlib import closing

import pytest
from django.contrib.auth.hashers import is_password_usable

from tests.admin.conftest import Visitor
from tests.support import servers
from tests.support.daemon import Daemon
from tests.support.gateway import canary_use, step
from tests.support.model_server import Hold, call, say
from tests.support.needs import only_embedded, only_scaled_out

SECRET = "the-vault-s-own-word"
APP = "io.webharness.canary"


def use(daemon, tool, **args):
    daemon.http.headers["Authorization"] = f"Bearer {daemon.owner_key}"
    return canary_use(daemon.http, tool, **args)


@pytest.fixture(scope="module")
def live(model, tmp_path_factory):
    """A daemon that was backed up in the middle of a run, and that has since finished it."""
    daemon = Daemon(tmp_path_factory.mktemp("live"), model).start()
    daemon.owner_key, daemon.archive = daemon.key("admin"), daemon.root / "backup.zip"
    use(daemon, "vault.write", key="word", value=SECRET)
    use(daemon, "sql.execute", sql="CREATE TABLE notes (text); INSERT INTO notes VALUES ('kept')")
    use(daemon, "fs.write", path="deep/note.txt", content="kept too")
    (daemon.root / "outside").write_text("not the app's")
    (daemon.home / "apps" / APP / "files/link").symlink_to(daemon.root / "outside")
    (daemon.home / ".env").write_text("HARNESS_MAX_STEPS=77\n")
    daemon.post("/v1/recipes", name="kept", steps=[step(f"{APP}.vault.list")])
    daemon.ended = daemon.run(model.script(say("Remember zanzibar.")))["run_id"]
    hold = Hold()
    daemon.unfinished = daemon.start_run(
        model.script(
            call("write", path="log", content="once", append=True),
            say("Done.", hold=hold),
        )
    )
    assert hold.reached.wait(20)
    daemon.said = daemon.harness("backup", daemon.archive)
    hold.release()
    assert daemon.wait(daemon.unfinished)["status"] == "completed"
    yield daemon
    daemon.stop()


def test_only_its_owner_can_read_a_backup(live):
    assert live.archive.stat().st_mode & 0o777 == 0o600


def test_a_backup_follows_no_link_and_says_so(live):
    with zipfile.ZipFile(live.archive) as archive:
        everything = b"".join(map(archive.read, archive.namelist()))

    assert b"not the app's" not in everything
    assert "files/link" in live.said.stderr


def test_a_backup_replaces_no_file(live):
    before = live.archive.read_bytes()
    assert "exists" in live.harness("backup", live.archive, check=False).stderr
    assert live.archive.read_bytes() == before


def test_a_restored_home_has_the_keys_runs_vault_apps_and_recipes_and_repeats_no_work(live, new_daemon):
    restored = new_daemon(**servers.scale_out(is_empty=True) if servers.IS_SCALED_OUT else {})
    restored.owner_key = live.owner_key
    assert live.unfinished in restored.harness("restore", live.archive).stdout
    restored.start()

    assert restored.token == live.token
    assert restored.events(live.ended) == live.events(live.ended)
    assert restored.get("/v1/conversations/search", q="zanzibar")["results"]
    assert restored.wait(live.unfinished)["status"] == "cancelled"
    assert (live.workspace / "log").read_text() == "once"
    (live.workspace / "log").unlink()  # So that the diff can come only from the backup.
    assert "+once" in restored.get(f"/v1/runs/{live.unfinished}/diff")["diff"]
    assert use(restored, "vault.read", key="word") == SECRET
    assert use(restored, "sql.query", sql="SELECT text FROM notes") == [{"text": "kept"}]
    assert (restored.home / "apps" / APP / "files/deep/note.txt").read_text() == "kept too"
    assert restored.get("/v1/recipes")["recipes"] == live.get("/v1/recipes")["recipes"] != []
    assert (restored.webharness_home / "recipes/kept.json").exists() != servers.IS_SCALED_OUT
    assert {(restored.home / name).stat().st_mode & 0o777 for name in ("token", "vault_key", ".env")} == {0o600}


def test_a_restore_does_not_revive_what_its_home_has_revoked_since(new_daemon):
    daemon = new_daemon().start()
    keys = {name: daemon.harness("key", "create", name).stdout.strip() for name in ("kept", "leaked")}
    keys["token"] = daemon.token
    for host, tool in (("kept.test", "canary.clipboard.read"), ("leaked.test", "canary.vault.read")):
        daemon.harness("network", "allow", host)
        daemon.harness("grant", tool)
    daemon.harness("backup", archive := daemon.root / "backup.zip")
    daemon.harness("key", "revoke", "leaked")
    daemon.harness("key", "revoke", "home")
    daemon.harness("network", "revoke", "leaked.test")
    daemon.harness("grant", "--revoke", "canary.vault.read")
    daemon.stop()
    if servers.IS_SCALED_OUT:
        daemon.env |= servers.scale_out(is_empty=True)
    said = daemon.harness("restore", archive, "--replace").stdout
    daemon.start()

    answers = {name: daemon.client(key).get("/v1/runs").status_code for name, key in keys.items()}
    assert answers == {"kept": 200, "leaked": 401, "token": 401}
    assert "  Keys: kept\n" in said
    assert f"  Grants: {APP}.clipboard.read for home\n  Hosts: kept.test\n" in said


@pytest.fixture
def used(new_daemon):
    daemon = new_daemon()
    daemon.home.mkdir()
    (daemon.home / "vault_key").write_text("the old key")
    (daemon.home / ".env").write_text("HARNESS_MAX_STEPS=5\n")
    return daemon


def refusal(daemon, *arguments):
    key = (daemon.home / "vault_key").read_text()
    done = daemon.harness("restore", *arguments, check=False)
    assert (done.returncode, (daemon.home / "vault_key").read_text()) == (1, key)
    return done.stderr


def test_a_home_whose_daemon_runs_is_not_replaced(live):
    assert "already running" in refusal(live, live.archive, "--replace")


@only_scaled_out
def test_a_database_with_tables_is_not_replaced(live, new_daemon):
    assert "has tables" in new_daemon().harness("restore", live.archive, "--replace", check=False).stderr


@only_embedded
def test_a_used_home_is_not_replaced_without_the_option(live, used):
    assert "--replace" in refusal(used, live.archive)


@only_embedded
def test_a_damaged_backup_changes_nothing(live, used):
    damaged = bytearray(live.archive.read_bytes())
    damaged[500] ^= 0xFF
    (used.root / "damaged.zip").write_bytes(damaged)

    assert "Nothing was changed" in refusal(used, used.root / "damaged.zip", "--replace")


@only_embedded
def test_a_database_that_another_process_has_open_is_not_replaced(live, used):
    with closing(sqlite3.connect(used.home / "db.sqlite3")) as other_process:
        other_process.executescript("PRAGMA journal_mode=WAL; CREATE TABLE old (x)")
        assert "Another process" in refusal(used, live.archive, "--replace")


@only_embedded
def test_replace_moves_the_old_files_to_a_folder_and_keeps_the_settings(live, used):
    (used.home / "db.sqlite3").write_text("damaged")
    used.harness("restore", live.archive, "--replace")

    [moved] = used.home.glob("replaced-*")
    assert {file.name for file in moved.iterdir()} == {"vault_key", "db.sqlite3"}
    assert (used.home / "vault_key").read_text() == (live.home / "vault_key").read_text()
    assert [(used.home / name).read_text()[-3:] for name in (".env", ".env.restored")] == ["=5\n", "77\n"]


def restore_over(daemon, archive):
    daemon.stop()
    if servers.IS_SCALED_OUT:
        daemon.env |= servers.scale_out(is_empty=True)
    return daemon.harness("restore", archive, "--replace").stdout


def test_a_restore_does_not_revive_a_user_who_has_lost_access_since(new_daemon):
    daemon = new_daemon().start()
    owner, staff = Visitor(daemon).signed_in_as_owner(), {"is_active": "on", "is_staff": "on"}
    pages = {}
    for name in ("deactivated", "deleted", "demoted", "kept", "reactivated"):
        pages[name] = owner.submit("auth/user/add/", username=name, usable_password="false")
        owner.submit(pages[name], username=name, **staff)
    daemon.harness("backup", archive := daemon.root / "backup.zip")
    owner.submit(pages["deleted"].replace("change", "delete"), post="yes")
    owner.submit(pages["demoted"], username="demoted", is_active="on")
    for name in ("deactivated", "reactivated"):
        owner.submit(pages[name], username=name, is_staff="on")
    owner.submit(pages["reactivated"], username="reactivated", **staff, first_name="Again")

    assert "  Users: kept, owner, reactivated\n" in restore_over(daemon, archive)


def test_a_restore_does_not_revive_a_password_that_has_been_changed_since(new_daemon):
    daemon = new_daemon().start()
    owner = Visitor(daemon).signed_in_as_owner()
    passwords = ("the one that leaked", "the one that replaced it")
    old, new = ({"usable_password": "true", "password1": each, "password2": each} for each in passwords)
    pages = {name: owner.submit("auth/user/add/", username=name, **old) for name in ("changed", "kept")}
    daemon.harness("backup", archive := daemon.root / "backup.zip")
    owner.submit(pages["changed"].replace("change/", "password/"), **new)
    restore_over(daemon, archive)

    stored = dict(daemon.sql("SELECT username, password FROM auth_user WHERE is_active"))
    assert [is_password_usable(stored[name]) for name in ("changed", "kept")] == [False, True]


def test_a_restore_does_not_revive_a_permission_that_has_been_taken_away_since(new_daemon):
    daemon = new_daemon().start()
    owner, staff = Visitor(daemon).signed_in_as_owner(), {"is_active": "on", "is_staff": "on"}
    ids = [id for (id,) in daemon.sql("SELECT id FROM auth_permission WHERE codename IN ('add_run', 'view_run')")]
    owner.submit("auth/group/add/", name="team", permissions=ids)
    [(team,)] = daemon.sql("SELECT id FROM auth_group")
    both, one, everything = {"user_permissions": ids}, {"user_permissions": ids[:1]}, {"is_superuser": "on"}
    rights = {
        "lost": (both, one),
        "demoted": (everything, both),
        "in-group": ({"groups": team}, {"groups": team}),
        "gained": (one, both),
        "promoted": (one, everything),
    }
    pages = {name: owner.submit("auth/user/add/", username=name, usable_password="false") for name in rights}
    for name, (before, _) in rights.items():
        owner.submit(pages[name], username=name, **staff, **before)
    daemon.harness("backup", archive := daemon.root / "backup.zip")
    for name, (_, after) in rights.items():
        owner.submit(pages[name], username=name, **staff, **after)
    owner.submit(f"auth/group/{team}/change/", name="team", permissions=ids[:1])

    assert "  Users: gained, owner, promoted\n" in restore_over(daemon, archive)
