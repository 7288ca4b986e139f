"""Whatever a config holds and however it is laid out, only our entry changes."""

import json
import re
import tomllib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mcp_gateway.hosts.entry import entry_register, entry_unregister, entry_wanted
from mcp_gateway.hosts.files import config_parse
from mcp_gateway.hosts.table import HOSTS

pytestmark = pytest.mark.usefixtures("user")
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck)
)

TEXTS = [
    "",
    "harness",
    "mcpServers",
    "// no",
    "/* no",
    "*/",
    '",}',
    "\\",
    "é\u2028😀",
    "# no",
    "[mcp_servers.harness]",
    "'''",
]
OLD_ENTRIES = [{}, {"command": "/old", "mine": [1]}, {"env": {"HARNESS_ADDR": ":1"}}, {"args": [], "env": {"A": "b"}}]


def some_table(random, depth=2):
    def value():
        if depth and random.random() < 0.3:
            return some_table(random, depth - 1)
        return random.choice([1.5, True, random.choice(TEXTS), random.sample(TEXTS, 2)])

    return {name: value() for name in random.sample(TEXTS, random.randrange(3))}


def some_config(random, key):
    servers = {name: some_table(random) for name in random.sample(["a", "harness2", "b.c"], random.randrange(3))}
    if random.random() < 0.6:
        servers["harness"] = random.choice(OLD_ENTRIES)
    members = [*some_table(random).items(), (key, dict(random.sample(list(servers.items()), len(servers))))]
    return {name: value for name, value in random.sample(members, len(members)) if name != key or servers}


def as_jsonc(random, value):
    def gap():
        return random.choice(["", " ", "\n", "\n\t", ' // kept "{,\n', "/* kept\n}, // */"])

    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    members = []
    for name, each in value.items():
        member = f"{json.dumps(name)}{gap()}:{gap()}{as_jsonc(random, each)}"
        members.append(gap() + (member.replace("kept", "ours") if name == "harness" else member) + gap())
    return "{" + ",".join(members) + random.choice(["", ","]) * bool(members) + gap() + "}"


def as_toml(random, table, header=()):
    def key(*names):
        return ".".join(
            name if name.isalnum() and random.random() < 0.5 else json.dumps(name, ensure_ascii=False) for name in names
        )

    def inline(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key(name)} = {inline(each)}" for name, each in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)

    lines, tables = [], []
    for name, value in table.items():
        style = random.choice(["header", "header", "dotted", "inline"]) if isinstance(value, dict) else ""
        if style == "header":
            tables.append(f"[{key(*header, name)}]\n{as_toml(random, value, (*header, name))}")
        elif style == "dotted" and value:
            lines += [f"{key(name, inner)} = {inline(each)}\n" for inner, each in value.items()]
        elif isinstance(value, list):
            lines.append(f"{key(name)} = [\n{''.join(f'  {inline(each)}, #]{chr(10)}' for each in value)}]\n")
        else:
            lines.append(f"{key(name)} = {inline(value)}\n")
    return "".join(random.choice(["", "\n", "# kept\n"]) + each for each in lines + tables)


def check_round_trip(random, host, path, config, text):
    newline, bom = random.choice(["\n", "\r\n"]), random.choice(["", "\ufeff"])
    original = (bom + "\n" + text).replace("\n", newline).encode()
    path.write_bytes(original)
    assert config_parse(path=path, data=original) == config
    servers = dict(config.get(host.key, {}))
    old = servers.pop("harness", None)

    def rest_is_kept():
        data = path.read_bytes()
        assert data.startswith(bom.encode())
        assert data.count(b"kept") == original.count(b"kept")
        assert set(re.findall(rb"\r?\n", data)) <= {newline.encode()}
        now = {host.key: {}} | config_parse(path=path, data=data)
        ours = now[host.key].pop("harness", None)
        assert now == config | {host.key: servers}
        return ours

    entry_register(host=host, path=path)
    ours, wanted = rest_is_kept(), entry_wanted()
    assert (ours["command"], ours["args"], ours.get("mine")) == (wanted.command, wanted.args, (old or {}).get("mine"))
    assert ours["env"] == wanted.env | ({"A": "b"} if old and "args" in old else {})
    if old is None and host.name != "codex":
        added = iter(path.read_bytes())
        assert all(byte in added for byte in original), "Adding the entry took something out."
    assert entry_register(host=host, path=path).kind == "none"

    entry_unregister(host=host, path=path)
    assert rest_is_kept() is None


@seeded
@given(random=st.randoms(use_true_random=True))
def test_a_json_config_changes_only_in_our_entry(tmp_path, random):
    config = some_config(random, "context_servers")
    check_round_trip(random, HOSTS["zed"], tmp_path / "settings.json", config, as_jsonc(random, config))


@seeded
@given(random=st.randoms(use_true_random=True))
def test_a_toml_config_changes_only_in_our_entry(tmp_path, random):
    config = some_config(random, "mcp_servers")
    text = as_toml(random, config).removesuffix(random.choice(["", "\n"]))
    check_round_trip(random, HOSTS["codex"], tmp_path / "config.toml", config, text)


@pytest.mark.parametrize(
    "text",
    [
        *("", "\ufeff", " \r\n", "// Nothing yet.", '{"context_servers": null}'),
        '{"context_servers": {"harness": null}}',
        '{"context_servers": {"harness": {"command": "/a"}, "h\\u0061rness": {"command": "/b"}}}',
        '{"context_servers": {"a": {}}, "context_servers": {}}',
    ],
)
def test_an_empty_or_odd_json_config_gets_the_entry_and_loses_it(tmp_path, text):
    (path := tmp_path / "settings.json").write_bytes(text.encode())
    entry_register(host=HOSTS["zed"], path=path)
    assert config_parse(path=path, data=path.read_bytes())["context_servers"]["harness"]["args"] == ["--all", "--start"]
    entry_unregister(host=HOSTS["zed"], path=path)
    assert config_parse(path=path, data=path.read_bytes()) == {"context_servers": {}}


def test_removing_a_toml_entry_restores_the_file(tmp_path):
    original = b'model = "o3"\r\n\r\n[mcp_servers.notes]\r\ncommand = "n"\r\n# The end.\r\n'
    (path := tmp_path / "config.toml").write_bytes(original)
    entry_register(host=HOSTS["codex"], path=path)
    assert list(tomllib.loads(path.read_text())["mcp_servers"]) == ["notes", "harness"]
    entry_unregister(host=HOSTS["codex"], path=path)
    assert path.read_bytes() == original
