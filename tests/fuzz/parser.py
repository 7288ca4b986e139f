"""One parser under atheris: `python -m tests.fuzz.parser NAME CORPUS [libFuzzer's options]`."""

import asyncio
import os
import sys
from pathlib import Path

import atheris
import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.support.settings"
with atheris.instrument_imports(include=["harness_site", "conversations", "runs", "recipes", "mcp_gateway"]):
    django.setup()
    os.environ["HF_HUB_OFFLINE"] = "1"
    from harness_site.commands import database_prepare
    from harness_site.text import clean
    from runs.toolkit import registry
    from tests.fuzz import targets

    registry.built_in()


def forbid_reaching_out(event, arguments):
    if event in ("subprocess.Popen", "os.posix_spawn", "os.exec", "os.system", "socket.connect"):
        raise SystemExit(f"An input led to {event}.")


target, corpus = getattr(targets, sys.argv.pop(1)), Path(sys.argv[1])
for number, seed in enumerate(targets.SEEDS[target]):
    (corpus / str(number)).write_text(seed)
database_prepare()
sys.addaudithook(forbid_reaching_out)
loop = asyncio.new_event_loop()
atheris.Setup(sys.argv, lambda data: loop.run_until_complete(target(clean(data.decode(errors="replace")))))
atheris.Fuzz()
