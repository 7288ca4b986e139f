import hashlib
import random

from tests.runs.workspace.sandbox.network.conftest import DIRECT, new_host


def test_large_bodies_pass_unchanged_in_both_directions(runs, world):
    host, data = new_host(), random.Random(1).randbytes(3_000_000)
    world.web.pages[f"{host}/big"] = (200, {}, data)
    (runs.folder / "big").write_bytes(data)
    ways = (f"curl -sS http://{host}", f"curl -sS https://{host}", f"{DIRECT} http://{host}")
    run_id = runs.start("; ".join(f"{way}/big -H Expect: --data-binary @big | sha256sum" for way in ways))
    runs.answer(run_id)
    assert runs.outputs(run_id)[0].split()[::2] == [hashlib.sha256(data).hexdigest()] * 3
    assert [request.body == data for request in world.web.seen if request.host == host] == [True] * 3
