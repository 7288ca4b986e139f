import pytest

from tests.support.model_server import call, say

DONE = say("Done.")
# Without a listener, bash would ask about the network before each command.
SCANNING = {"HARNESS_SANDBOX_LISTENER": "false", "HARNESS_NETWORK": "allow"}
REPOSITORY = "git init -q -b main; git add -A; git commit -qm first"


def bash(command, **options):
    return call("bash", command=command, **options)


def diff(daemon, run_id, **query):
    return daemon.http.get(f"/v1/runs/{run_id}/diff", params=query).raise_for_status().json()


def undo(daemon, run_id, **request):
    return daemon.post(f"/v1/runs/{run_id}/undo", **request)


def names(entries):
    return [entry["path"] for entry in entries]


def certain(shown):
    return [file["path"] for file in shown["files"] if not file.get("uncertain")]


both = pytest.mark.parametrize("listens", [True, False], ids=["listener", "scan"], indirect=True)
