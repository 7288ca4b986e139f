"""Write reference.md from the code. With --check, fail if it is stale instead."""

import ast
import inspect
import itertools
import os
import sys
from pathlib import Path

import django
import msgspec
from django.core.management import get_commands, load_command_class

os.environ.update(DJANGO_SETTINGS_MODULE="harness_site.settings")
django.setup()

from django.conf import settings  # noqa: E402
from drf_spectacular.generators import SchemaGenerator  # noqa: E402

from harness_site.config import Config  # noqa: E402
from mcp_gateway.server import surfaces  # noqa: E402
from runs.toolkit import registry  # noqa: E402
from runs.toolkit.tool import HARNESS_APP  # noqa: E402

PAGE = Path(__file__).with_suffix(".md")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def command_rows(parser, words, text):
    actions = [action for action in parser._actions if action.help != "==SUPPRESS==" and action.dest != "help"]
    if branches := next((action for action in actions if hasattr(action, "_choices_actions")), None):
        for choice in branches._choices_actions:
            yield from command_rows(branches.choices[choice.dest], [*words, choice.dest], choice.help)
        return
    options = []
    for action in actions:
        value = "|".join(map(str, action.choices)) if action.choices else str(action.metavar or action.dest.upper())
        name = " ".join([*action.option_strings[-1:], *[value] * (action.nargs != 0)])
        if action.option_strings or action.help:
            options.append(f"`{name}` {(action.help or '') % vars(action)}")
        if not action.option_strings:
            words = [*words, f"[{name}]" if action.nargs in ("?", "*") else name]
    yield f"`{' '.join(words)}`", text, "<br>".join(options)


def commands():
    for name, app in sorted(get_commands().items()):
        if app in settings.HARNESS_APPS:
            command = load_command_class(app, name)
            yield from command_rows(command.create_parser("harness", name), [name], command.help)


def variables():
    body = ast.parse(inspect.getsource(Config)).body[0].body
    texts = {
        field.target.id: text.value.value
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
    for field in msgspec.structs.fields(Config):
        default = (
            ""
            if field.default in (None, "")
            else f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`"
        )
        yield f"`{field.encode_name}`", default, texts[field.name]


def tool_rows(tools):
    for tool in tools:
        required = tool.schema.get("required", ())
        arguments = ", ".join(f"`{name}`" + "?" * (name not in required) for name in tool.schema.get("properties", ()))
        yield f"`{tool.name}`", arguments, tool.tier.value, tool.description


def routes():
    for path, methods in SchemaGenerator().get_schema(public=True)["paths"].items():
        for method, operation in methods.items():
            yield f"`{method.upper()} {path}`", operation.get("description", "")


def page():
    tools = registry.built_in().values()
    catalog = [tool for tool in tools if tool.catalog_name]
    columns = ("Tool", "Arguments", "Tier", "Does")
    parts = [
        "# Reference",
        "`make docs` writes this page from the code. `?` marks what is optional.",
        "## Commands",
        "Each is `harness COMMAND`, or `python manage.py COMMAND`.",
        table(("Command", "Does", "Options"), commands()),
        "## Settings",
        "From the environment, then `.env` in `HARNESS_HOME`, then `.env` beside `manage.py`. "
        "The providers' keys and addresses are under [models](models.md).",
        table(("Variable", "Default", "Meaning"), variables()),
        "## MCP tools",
        "[Each surface](mcp.md) has a selection of these.",
        table(columns, tool_rows(map(registry.get, surfaces.ALL.tools))),
        "## Catalog",
        "What a run has, and what `harnessd --mcp` serves.",
        table(columns, tool_rows(tool for tool in catalog if not tool.deferred)),
        "A run sees the deferred tools once `find_tool` has found them. Other servers' tools join them as "
        "`mcp_<server>_<tool>`.",
        table(columns, tool_rows(tool for tool in catalog if tool.deferred)),
        "## Capabilities",
        table(("Capability", *columns[1:]), tool_rows(tool for tool in tools if tool.app != HARNESS_APP)),
        "## REST",
        "`/v1/schema` has the requests and answers.",
        table(("Route", "Does"), routes()),
    ]
    return "\n\n".join(parts) + "\n"


if "--check" not in sys.argv:
    PAGE.write_text(page())
elif PAGE.read_text() != page():
    sys.exit(f"{PAGE.name} is stale. Run: make docs")
