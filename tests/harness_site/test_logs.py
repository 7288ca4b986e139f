import logging
import subprocess
import sys

import pytest

from harness_site import logs
from tests.support.daemon import eventually
from tests.support.model_server import fail, say


def line_for(error):
    record = logging.makeLogRecord({"msg": "failed", "exc_info": (type(error), error, None)})
    return logs.Formatter().format(record)


@pytest.mark.parametrize(
    "text",
    [
        "the key hk_SECRETSECRETSECRET is unknown",
        "{'authorization': 'Bearer SECRET.SECRET.SECRET'}",
        "GET /admin/login/SECRETSECRETSECRET failed",
        "cannot reach postgres://harness:SEC@RET@db/harness",
        "cannot reach redis://:SECRET@cache:6379",
        "cannot reach https://example.com/mcp?page=1&api_key=SECRET",
        "the provider refused SECRET-of-any-shape",
        "no such column: 'SECRET\\nof the vault'",
    ],
)
def test_a_secret_that_an_exception_quotes_is_hidden(text, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "SECRET-of-any-shape")
    logs.conceal("SECRET\nof the vault")

    line = line_for(ValueError(text))
    assert logs.HIDDEN in line
    assert "SEC" not in line
    assert "RET" not in line


def test_text_from_outside_cannot_forge_a_line_or_control_a_terminal():
    _, *rest = line_for(ValueError("x\n2030-01-01 INFO forged\x1b[2J")).split("\n")

    assert all(line.startswith("  ") and "\x1b" not in line for line in rest)


def test_a_line_names_the_run_that_it_is_about(daemon, model):
    run_id = daemon.run(model.script(fail(429, retry_after=0), say("Done.")))["run_id"]

    eventually(lambda: f"[{run_id}]: completed" in daemon.log)
    assert any(f"[{run_id}]" in line and "Trying again" in line for line in daemon.log.splitlines())


def test_a_log_file_is_private_bounded_and_gets_crash_output_too(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_MAX_LOG_BYTES", "1000")
    program = """
import logging, pathlib
from harness_site import logs
logs.log_to(pathlib.Path("log"))
for number in range(500):
    logging.warning("line %d", number)
raise SystemExit("a crash")
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path)

    sizes = {file.name: (file.stat().st_size < 1100, file.stat().st_mode & 0o777) for file in tmp_path.iterdir()}
    assert sizes == {"log": (True, 0o600), "log.1": (True, 0o600)}
    assert (tmp_path / "log").read_text().endswith("line 499\na crash\n")
