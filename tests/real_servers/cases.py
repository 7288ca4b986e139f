"""Each server, and the calls to make. `{folder}` is the workspace, and `{site}` a web site on loopback."""

from typing import NamedTuple


class Server(NamedTuple):
    package: str
    """With `npm:` or `pip:` in front."""
    command: list[str]
    calls: list[tuple[str, dict]]
    env: tuple[tuple[str, str], ...] = ()
    varies: str = "(?!)"
    """A pattern for what differs between any two runs of it."""


SQL = [
    "CREATE TABLE t (n INTEGER, name TEXT)",
    "INSERT INTO t VALUES (1, 'Zoë'), (9007199254740993, NULL)",
    "SELECT * FROM t",
    "SELECT * FROM missing",
]
THOUGHT = {"thought": "Begin.", "thoughtNumber": 1, "totalThoughts": 2, "nextThoughtNeeded": True}
SERVERS = {
    "everything": Server(
        "npm:@modelcontextprotocol/server-everything@2026.8.31",
        ["mcp-server-everything"],
        [
            ("echo", {"message": "héllo $HOME 数据"}),
            ("get-sum", {"a": 1.5, "b": 2}),
            ("get-tiny-image", {}),
            ("get-annotated-message", {"messageType": "error", "includeImage": True}),
            ("get-resource-links", {"count": 3}),
            ("get-resource-reference", {"resourceType": "Text", "resourceId": 1}),
            ("get-structured-content", {"location": "Chicago"}),
            ("gzip-file-as-resource", {"data": "data:text/plain,hello", "outputType": "resource"}),
            ("trigger-long-running-operation", {"duration": 1, "steps": 4}),
            ("get-roots-list", {}),
            ("trigger-elicitation-request", {}),
            ("toggle-simulated-logging", {}),
        ],
        varies=r"\d+:\d\d:\d\d",
    ),
    "filesystem": Server(
        "npm:@modelcontextprotocol/server-filesystem@2026.8.31",
        ["mcp-server-filesystem"],
        [
            ("list_allowed_directories", {}),
            ("write_file", {"path": "{folder}/new.txt", "content": "one\r\ntwo\n"}),
            ("edit_file", {"path": "{folder}/new.txt", "edits": [{"oldText": "two", "newText": "2"}]}),
            ("read_text_file", {"path": "{folder}/long.txt"}),
            ("read_media_file", {"path": "{folder}/dot.png"}),
            ("list_directory", {"path": "{folder}"}),
            ("read_text_file", {"path": "{folder}/../outside.txt"}),
        ],
    ),
    "memory": Server(
        "npm:@modelcontextprotocol/server-memory@2026.8.31",
        ["mcp-server-memory"],
        [
            ("create_entities", {"entities": [{"name": "Shop", "entityType": "repo", "observations": ["Python"]}]}),
            ("search_nodes", {"query": "python"}),
            ("add_observations", {"observations": [{"entityName": "Nothing", "contents": ["x"]}]}),
            ("delete_entities", {"entityNames": ["Shop"]}),
            ("read_graph", {}),
        ],
        env=(("MEMORY_FILE_PATH", "{folder}/memory.jsonl"),),
    ),
    "thinking": Server(
        "npm:@modelcontextprotocol/server-sequential-thinking@2026.8.31",
        ["mcp-server-sequential-thinking"],
        [("sequentialthinking", THOUGHT), ("sequentialthinking", THOUGHT | {"thoughtNumber": "2"})],
    ),
    "playwright": Server(
        "npm:@playwright/mcp@0.0.88",
        ["playwright-mcp", "--isolated", "--executable-path={chromium}", "--no-sandbox", "--headless"],
        [
            ("browser_navigate", {"url": "{site}/"}),
            ("browser_snapshot", {}),
            ("browser_evaluate", {"function": "() => document.title"}),
            ("browser_take_screenshot", {"type": "png", "scale": "css"}),
            ("browser_evaluate", {"function": "() => missing"}),
            ("browser_close", {}),
        ],
        varies=r"\d{4}-\d\d-\d\dT[\d-]+Z",
    ),
    "devtools": Server(
        "npm:chrome-devtools-mcp@1.17.0",
        [
            *("chrome-devtools-mcp", "--isolated", "--executablePath={chromium}", "--chromeArg=--no-sandbox"),
            *("--no-usage-statistics", "--headless"),
        ],
        [
            ("list_pages", {}),
            ("navigate_page", {"pageId": 1, "url": "{site}/"}),
            ("take_snapshot", {"pageId": 1}),
            ("take_screenshot", {"pageId": 1}),
        ],
    ),
    "git": Server(
        "pip:mcp-server-git==2026.10.19",
        ["mcp-server-git"],
        [
            ("git_status", {"repo_path": "{folder}"}),
            ("git_add", {"repo_path": "{folder}", "files": ["long.txt"]}),
            ("git_diff_staged", {"repo_path": "{folder}"}),
            ("git_show", {"repo_path": "{folder}", "revision": "missing"}),
        ],
    ),
    "time": Server(
        "pip:mcp-server-time==2026.10.19",
        ["mcp-server-time"],
        [
            ("convert_time", {"source_timezone": "Europe/Paris", "time": "12:00", "target_timezone": "Asia/Tokyo"}),
            ("get_current_time", {"timezone": "Nowhere/City"}),
        ],
    ),
    "fetch": Server(
        "pip:mcp-server-fetch==2026.10.24",
        ["mcp-server-fetch", "--allow-private-ips"],
        [("fetch", {"url": "{site}/", "raw": True}), ("fetch", {"url": "{site}/missing"})],
    ),
    "sqlite": Server(
        "pip:mcp-server-sqlite==2025.4.25 mcp<2",
        ["mcp-server-sqlite", "--db-path", "{folder}/data.db"],
        [
            *zip(("create_table", "write_query", "read_query", "read_query"), ({"query": q} for q in SQL), strict=True),
            ("append_insight", {"insight": "Few rows."}),
        ],
    ),
    "duckdb": Server(
        "pip:mcp-server-motherduck==1.1.0",
        ["mcp-server-motherduck", "--read-write", "--db-path", ":memory:"],
        [*(("execute_query", {"sql": sql.replace("INTEGER", "BIGINT")}) for sql in SQL), ("list_tables", {})],
    ),
    "markitdown": Server(
        "pip:markitdown-mcp==0.0.1a8",
        ["markitdown-mcp"],
        [("convert_to_markdown", {"uri": "{site}/"}), ("convert_to_markdown", {"uri": "file://{folder}/missing"})],
    ),
}
