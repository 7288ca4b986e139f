"""Work that a 1.0.0 cluster left unfinished."""

from tests.support import servers
from tests.support.daemon import eventually
from tests.support.model_server import Hold, say
from tests.support.needs import only_scaled_out
from tests.upgrade.conftest import release_unpack


@only_scaled_out
def test_what_a_killed_cluster_left_running_and_queued_continues(new_daemon, model, tmp_path_factory):
    release, hold = release_unpack(tmp_path_factory.mktemp("release")), Hold()
    settings = {"HARNESS_MAX_CONCURRENT_RUNS": 1, "HARNESS_LEASE_SECONDS": 2, **servers.scale_out(is_empty=True)}
    server = new_daemon(PYTHONPATH=release, **settings).start()
    runs = [server.start_run(model.script(say("Done.", hold=hold), say("Done.")), conversation_id="one")]
    assert hold.reached.wait(20)
    runs += [server.start_run("Hello.", conversation_id=name) for name in ("one", "two")]
    server.kill()
    hold.release()
    old_entries = "SELECT 1 FROM procrastinate_jobs WHERE queue_name IN ('runs.run', 'clock')"
    assert server.sql(old_entries)

    del server.env["PYTHONPATH"]
    server.start()

    assert [server.wait(run_id)["output"] for run_id in runs] == ["Done."] * 3
    eventually(lambda: not server.sql(old_entries))
