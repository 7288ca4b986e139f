"""Runs these tests, with pytest's options. Root runs them as `nobody`, since root passes checks that users do not."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TOOLCHAINS = (".pyenv", ".rustup", ".cargo/bin", ".nvm")


def show_only(home, places):
    """In this mount namespace, replace root's private home with one that has only these folders."""
    kept = {place: os.open(place, os.O_PATH) for place in places if place.is_relative_to(home) and place.is_dir()}
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", home], check=True)
    for place, descriptor in kept.items():
        place.mkdir(parents=True, exist_ok=True)
        source = f"/proc/{os.getpid()}/fd/{descriptor}"
        subprocess.run(["mount", "--no-canonicalize", "--rbind", source, place], check=True)


def main(options):
    if os.getuid() == 0 and options[:1] != ["--unshared"]:
        os.execvp("unshare", ["unshare", "--mount", sys.executable, "-m", __package__, "--unshared", *options])
    # Not in /tmp, which a sandbox replaces with its own.
    folder, account = tempfile.mkdtemp(prefix="toolchains-", dir="/var/tmp"), {}
    if os.getuid() == 0:
        options, nobody, home = options[1:], pwd.getpwnam("nobody"), Path.home()
        show_only(home, [*(home / name for name in TOOLCHAINS), Path(sys.base_prefix), Path(sys.prefix), CHECKOUT])
        os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    pytest = [sys.executable, "-m", "pytest", "--verbose", f"--basetemp={folder}/t", "--timeout=900"]
    pytest += ["-p", "no:cacheprovider", "-p", "no:hypothesispytest"]  # They would write in the checkout.
    try:
        return subprocess.run([*pytest, Path(__file__).parent, *options], cwd=CHECKOUT, **account).returncode
    finally:
        shutil.rmtree(folder, ignore_errors=True)


sys.exit(main(sys.argv[1:]))
