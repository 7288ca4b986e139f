"""Django's settings for the test process, after it has been moved to a home of its own."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

ROOT = Path(tempfile.mkdtemp(prefix="harness-tests-")).resolve()
atexit.register(shutil.rmtree, ROOT, ignore_errors=True)

# Real toolchains, and the model cache, stay where they are.
REAL_HOME = Path(os.environ.setdefault("TESTS_REAL_HOME", str(Path.home())))
os.environ.setdefault("HF_HOME", str(REAL_HOME / ".cache/huggingface"))
for name in list(os.environ):
    if name.startswith(("HARNESS_", "WEBHARNESS_", "XDG_", "OPENAI_", "ANTHROPIC_")) or name.endswith("_API_KEY"):
        del os.environ[name]
for name in ("DATABASE_URL", "REDIS_URL", "DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS"):
    os.environ.pop(name, None)
# These would lead the installer out of that home, to the real hosts' configs.
for name in list(os.environ):
    if name.startswith(("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "VSCODE_", "FLATPAK_", "WSL_")):
        del os.environ[name]
# The tests start many processes, each of which would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
(ROOT / "user").mkdir()
os.environ.update(HOME=str(ROOT / "user"), HARNESS_HOME=str(ROOT / "harness"), WEBHARNESS_HOME=str(ROOT / "webharness"))

from tests.support import servers  # noqa: E402

if servers.IS_SCALED_OUT:
    os.environ.update(DATABASE_URL=f"{servers.POSTGRES_URL}/harness", REDIS_URL=servers.REDIS_URL)

from harness_site.settings import *  # noqa: E402, F403
from harness_site.settings import DATABASES  # noqa: E402

# A file, as in production: threads and child processes must see the same database.
DATABASES["default"]["TEST"] = {"NAME": ROOT.name if servers.IS_SCALED_OUT else str(ROOT / "test.sqlite3")}
for name in ("DATABASE_URL", "REDIS_URL"):
    os.environ.pop(name, None)  # They have been read, and each `Daemon` gets a database of its own.
