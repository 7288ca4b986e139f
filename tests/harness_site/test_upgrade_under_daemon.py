"""Harness is reinstalled while its daemon runs."""

import shutil

import pytest

from harness_site.config import CHECKOUT
from harness_site.upgrades import PACKAGES
from tests.support.daemon import eventually
from tests.support.model_server import Hold, say
from tests.support.servers import free_port


@pytest.fixture
def site_packages(tmp_path):
    for package in PACKAGES:
        shutil.copytree(CHECKOUT / package, tmp_path / "site" / package)
    record_write(tmp_path / "site", "1.0")
    return tmp_path / "site"


def record_write(folder, version):
    (info := folder / f"django_agent_harness-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: django-agent-harness\nVersion: {version}\n")
    (info / "RECORD").touch()


def doctors_line(daemon):
    return next(line for line in daemon.harness("doctor", check=False).stdout.splitlines() if " daemon  " in line)


def test_the_daemon_restarts_with_the_new_code_and_its_run_continues(new_daemon, model, site_packages):
    # An empty PATH, so that the doctor has no toolchains to try.
    daemon = new_daemon(PYTHONPATH=site_packages, HARNESS_ADDR=f"127.0.0.1:{free_port()}", PATH="/none").start()
    run_id = daemon.start_run(model.script(say("Done.", hold=(hold := Hold())), say("Done.")))
    assert hold.reached.wait(20)

    source = site_packages / "harness_site/serving/consumers.py"
    source.write_text(source.read_text().replace('{"status": "ok"}', '{"status": "new"}'))
    assert doctors_line(daemon).startswith("warn")
    assert daemon.get("/healthz") == {"status": "ok"}

    shutil.rmtree(site_packages / "django_agent_harness-1.0.dist-info")
    record_write(site_packages, "1.1")
    eventually(lambda: daemon.log.count("is serving at") == 2)
    hold.release()

    assert daemon.get("/healthz") == {"status": "new"}
    assert daemon.wait(run_id)["output"] == "Done."
    assert doctors_line(daemon).startswith("ok")
    assert (daemon.stop(), "Traceback" in daemon.log) == (0, False)
