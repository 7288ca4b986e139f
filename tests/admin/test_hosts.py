import re

from tests.admin.conftest import problems


def listed(site):
    return site.sql("SELECT host, workspace FROM runs_allowedhost WHERE host LIKE %s ORDER BY host", "%.page.test")


def test_a_workspace_with_an_invalid_host_is_refused(owner, tmp_path):
    fields = {"name": "hosts", "tenant": "default"}
    assert "is not a host" in problems(owner.post("runs/workspace/add/", path=tmp_path, hosts="a/b", **fields))


def test_a_workspaces_page_edits_its_hosts_and_keeps_one_that_was_allowed_meanwhile(site, owner, tmp_path):
    fields = {"name": "hosts", "tenant": "default"}
    owner.submit("runs/workspace/add/", path=tmp_path, hosts="A.page.test\r\nhttps://b.page.test/docs", **fields)
    [(id,)] = site.sql("SELECT id FROM runs_workspace WHERE name = 'hosts'")
    page = owner.text(f"runs/workspace/{id}/change/")
    shown = re.search(r'name="shown_hosts" value="([^"]*)"', page)[1]
    assert "a.page.test\nb.page.test</textarea>" in page

    owner.submit("runs/allowedhost/add/", host="c.page.test", workspace="hosts", tenant="default")
    owner.submit(f"runs/workspace/{id}/change/", hosts="b.page.test", shown_hosts=shown, **fields)
    assert listed(site) == [("b.page.test", str(tmp_path)), ("c.page.test", str(tmp_path))]

    for (row,) in site.sql("SELECT id FROM runs_allowedhost WHERE workspace = %s", str(tmp_path)):
        assert ".page.test" in owner.text(f"runs/allowedhost/{row}/change/")
        owner.submit(f"runs/allowedhost/{row}/delete/", post="yes")
    assert listed(site) == []
    owner.submit(f"runs/workspace/{id}/delete/", post="yes")
