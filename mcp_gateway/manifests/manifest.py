"""`webharness.yml`: an app's name and the capabilities that it declares. Each error names its line."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from harness_site.errors import Invalid
from harness_site.text import clean, printable, shorten
from mcp_gateway.apps.app import BUNDLE_ID, RESERVED_NAMES
from mcp_gateway.capabilities import KNOWN
from runs.toolkit.tool import Tier

MAX_BYTES = 100_000
TIMEOUT_MS = 5_000
SLOW_TIMEOUT_MS = 65_000
"""For an app with `shell.run` or `network.connect`, which have their own timeouts."""


@dataclass(frozen=True)
class Manifest:
    bundle_id: str
    name: str
    tiers: dict[str, Tier]
    """By capability."""
    timeout_ms: int


class _LineError(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def manifest_read(path: Path) -> Manifest:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise Invalid(f"{path} is over {MAX_BYTES:,} bytes, too large for a manifest.")
        # Nodes have line numbers, and keep `name: no` a string.
        if not (root := yaml.compose(text, yaml.BaseLoader)):
            raise Invalid(f"{path}, line 1: it is empty. A manifest needs bundleId and capabilities.")
        return _manifest(root)
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Invalid(f"{path}, line {line}: this is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise Invalid(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    except _LineError as error:
        raise Invalid(f"{path}, {error}") from None


def _fields(node: yaml.Node, *required: str) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise _LineError(node, f"expected `key: value` lines, with {' and '.join(required)}.")
    fields: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if fields.setdefault(_text(key), value) is not value:
            raise _LineError(key, f"{_text(key)} is given twice. Keep one.")
    if missing := [name for name in required if name not in fields]:
        raise _LineError(node, f"{missing[0]} is missing.")
    return fields


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _LineError(node, "expected a single value here.")
    return shorten(printable(clean(node.value.strip())), 200)


def _manifest(root: yaml.Node) -> Manifest:
    """Other keys, such as `window` and `mcp`, are for runtimes that give an app a window."""
    fields = _fields(root, "bundleId", "capabilities")
    if not BUNDLE_ID.fullmatch(bundle_id := _text(fields["bundleId"])) or len(bundle_id) > 128:
        raise _LineError(fields["bundleId"], "a bundleId is letters, digits, _ and - between dots: com.example.notes.")
    if bundle_id.lower() in RESERVED_NAMES:
        raise _LineError(fields["bundleId"], f"{bundle_id} is built in. Choose another bundleId.")
    if not isinstance(listed := fields["capabilities"], yaml.SequenceNode) or not listed.value:
        raise _LineError(listed, "capabilities must be a list, with lines such as `- vault.read`.")
    tiers: dict[str, Tier] = {}
    for item in listed.value:
        name, tier = _capability(item)
        if tiers.setdefault(name, tier) is not tier:
            raise _LineError(item, f"{name} is given twice, with different tiers. Keep one.")
    timeout_ms = SLOW_TIMEOUT_MS if tiers.keys() & {"shell.run", "network.connect"} else TIMEOUT_MS
    if given := fields.get("timeoutMs"):
        if not re.fullmatch("[1-9][0-9]{0,6}", _text(given)):
            raise _LineError(given, "timeoutMs must be a whole number of milliseconds, such as 30000.")
        timeout_ms = int(_text(given))
    title = _text(fields["name"]) if "name" in fields else ""
    return Manifest(bundle_id, title or bundle_id, tiers, timeout_ms)


def _capability(item: yaml.Node) -> tuple[str, Tier]:
    fields = {"name": item} if isinstance(item, yaml.ScalarNode) else _fields(item, "name")
    if others := fields.keys() - {"name", "tier"}:
        raise _LineError(item, f"a capability has a name and a tier, and no {min(others)}.")
    if (name := _text(fields["name"]).lower()) not in KNOWN:
        like = difflib.get_close_matches(name, KNOWN, n=1)
        advice = f"Did you mean {like[0]}?" if like else f"They are: {', '.join(sorted(KNOWN))}."
        raise _LineError(item, f"there is no capability {name!r}. {advice}")
    allowed = [tier for tier in Tier if tier.rank >= KNOWN[name].tier.rank]
    tier = _text(fields["tier"]).lower() if "tier" in fields else KNOWN[name].tier
    if tier not in allowed:
        raise _LineError(fields["tier"], f"the tier of {name} may be {' or '.join(allowed)}.")
    return name, Tier(tier)
