"""Runs a second that read a file, edit it and run a command in a real repository, beside Agno's coding tools."""

import itertools
import json
import subprocess
from urllib.parse import urlencode

from harness_site.config import CHECKOUT
from tests.benchmarks import rig
from tests.benchmarks.model import EDITED_FILE, EDITED_NAME
from tests.benchmarks.rig import Row

CLONES = 16
CHANGED = b"1 file changed, 1 insertion(+), 1 deletion(-)"


class Clone:
    """Of Harness's own repository. Each connection works in one, and each of its runs raises a number by one."""

    def __init__(self, folder):
        subprocess.run(["git", "clone", "-q", CHECKOUT, folder], check=True)
        self.folder, self.value = folder, self._value_in(folder)

    @staticmethod
    def _value_in(folder):
        return int((folder / EDITED_FILE).read_text().partition(f"{EDITED_NAME} = ")[2].partition("\n")[0])

    @property
    def prompt(self):
        return f"Raise {EDITED_NAME} from {self.value} by one."

    def check(self, events):
        self.value += 1
        assert CHANGED in events, events[-2000:]
        assert self._value_in(self.folder) == self.value


def contestant(server, folder, run):
    clones = itertools.cycle([Clone(folder / f"clone{number}") for number in range(CLONES)])

    async def prepare(connection):
        connection.clone = next(clones)

    async def work(connection):
        connection.clone.check(await run(connection, connection.clone))

    return server, work, prepare


async def harness_run(connection, clone):
    started = await connection.request("POST", "/v1/runs", {"prompt": clone.prompt, "workspace": str(clone.folder)})
    events = await connection.request("GET", f"/v1/runs/{json.loads(started)['run_id']}/events")
    assert b'"stop_reason":"finished"' in events, events[-1000:]
    return events


async def agno_run(connection, clone):
    path, form = f"/agents/{clone.folder.name}/runs", urlencode({"message": clone.prompt, "stream": "true"})
    events = await connection.request("POST", path, form.encode(), "application/x-www-form-urlencoded")
    assert b"event: RunCompleted" in events, events[-1000:]
    return events


async def edits():
    folder = rig.new_folder()
    with (
        rig.scripted_model() as model,
        rig.harness(model) as daemon,
        rig.program(rig.peers_python(), "peers/agno_app.py", model.url, folder, CLONES) as agno,
    ):
        contestants = contestant(daemon, daemon.workspace, harness_run), contestant(agno, folder, agno_run)
        ours, theirs = await rig.rates(*contestants)
        yield Row("Runs a second that edit and run a command", f"{ours:.1f}", f"Agno: {theirs:.1f}", ours / theirs, 2)
