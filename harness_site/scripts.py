"""The installed scripts. Each is an alias of a management command."""

import atexit
import gc
import io
import os
import sys

import harness_site


def _run(arguments: list[str]) -> None:
    if sys.argv[1:] in (["version"], ["--version"]):
        from importlib.metadata import version

        print(version("django-agent-harness"))
        return
    # Garbage collection while loading, and again at exit, takes a third of a short command's time.
    # A busy daemon gains from fewer collections too.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    if arguments[:1] == ["mcp_stdio"]:
        from mcp_gateway.server.launch import run_without_django

        if run_without_django(arguments[1:]):
            return
    harness_site.reads_settings = arguments not in (["stop"], ["service", "remove"])
    from harness_site import home

    try:
        home.secret("secret_key")
    except OSError as error:
        raise SystemExit(
            f"Cannot use Harness's home: {error}. Fix its owner or permissions, or set HARNESS_HOME."
        ) from None
    if arguments[:1] == ["serve"]:
        home.daemon_starting()  # Before importing Django, which takes most of the start-up time.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Results are printed whole, whatever the locale's encoding.
    os.environ["DJANGO_SETTINGS_MODULE"] = "harness_site.settings"
    from django.core.management import execute_from_command_line

    try:
        execute_from_command_line(["harness", *arguments])
    except BrokenPipeError:  # The reader, such as head or less, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def harness() -> None:
    match sys.argv[1:]:
        case [] | ["help" | "--help" | "-h"]:
            _run(["commands"])
        case arguments:
            _run(arguments)


def harnessd() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument != "--mcp"]
    _run(["mcp_stdio" if "--mcp" in sys.argv else "serve", *arguments])


def harness_mcp() -> None:
    mode = [] if {"--proxy", "--all", "--gateway"} & set(sys.argv) else ["--proxy"]
    _run(["mcp_stdio", *mode, *sys.argv[1:]])


def webharness_mcp() -> None:
    _run(["mcp_stdio", "--gateway", "--start", *sys.argv[1:]])


def webharness_mcp_init() -> None:
    _run(["init_hosts", *sys.argv[1:]])
