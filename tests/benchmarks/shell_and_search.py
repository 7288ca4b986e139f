"""`bash`, `grep` and `glob` on a tree of 50,000 files, beside a bare shell and ripgrep.

python -m tests.benchmarks.shell_and_search
"""

import asyncio
import os
import statistics
import subprocess
import time

import django

ROUNDS = 15


def make_tree(folder):
    body = "".join(f"def function_{number}(value):\n    return value + {number}\n" for number in range(40))
    for number in range(50_000):
        path = folder / f"package{number // 2500}/module{number // 50}/file{number % 50}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(body + "needle_here = 1\n" * (number % 2000 == 0))
    subprocess.run("git init -q && git add .", shell=True, cwd=folder, check=True)


async def compare(folder):
    from harness_site.caller import HOME_CALLER
    from runs import registry
    from runs.tool import Call, Session

    call = Call(HOME_CALLER.replace(workspace=str(folder)), Session())
    async with call.session.exits:
        for name, arguments, peer in [
            ("bash", {"command": "true"}, ["bash", "-c", "true"]),
            ("grep", {"pattern": r"needle_\w+"}, ["rg", "-n", r"needle_\w+"]),
            ("glob", {"pattern": "file7.py"}, ["rg", "--files", "-g", "file7.py"]),
            ("glob", {"pattern": "*.py"}, ["rg", "--files", "-g", "*.py"]),
        ]:
            tool, ours, theirs = registry.get(name), [], []
            for _ in range(ROUNDS):
                started = time.perf_counter()
                await tool.handler(call, tool.parse(arguments))
                between = time.perf_counter()
                subprocess.run(peer, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True)
                ours.append(between - started)
                theirs.append(time.perf_counter() - between)
            ours, theirs = statistics.median(ours) * 1000, statistics.median(theirs) * 1000
            print(f"{name} {arguments}: {ours:.1f} ms; {' '.join(peer)}: {theirs:.1f} ms; {ours / theirs:.2f}x")


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.support.settings"
    django.setup()
    from django.core.management import call_command

    from tests.support.settings import ROOT

    call_command("migrate", verbosity=0)
    make_tree(ROOT / "tree")
    asyncio.run(compare(ROOT / "tree"))


if __name__ == "__main__":
    main()
