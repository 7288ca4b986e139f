"""Find the installed plugins: Django apps that are named in an entry-point group."""

from importlib import import_module
from importlib.metadata import entry_points

GROUP = "harness.plugins"


def plugin_apps() -> list[str]:
    """A plugin that cannot be imported stops Harness, since it may hold a rule that calls must pass."""
    found = sorted(entry_points(group=GROUP), key=lambda entry: entry.name)
    for entry in found:
        try:
            import_module(entry.module)
        except Exception as error:
            package = entry.dist.name if entry.dist else entry.name
            raise SystemExit(
                f"The plugin {entry.name} cannot be loaded: {error!r}. Repair or uninstall the package {package}."
            ) from None
    return list(dict.fromkeys(entry.module for entry in found))
