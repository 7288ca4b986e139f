"""Folders and repositories for tests."""

import os
import subprocess

IDENTITY = {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}


def sh(folder, script, stdin=""):
    """Its output, as the user would run it."""
    options = {"cwd": folder, "env": os.environ | IDENTITY, "input": stdin, "capture_output": True, "text": True}
    done = subprocess.run(["sh", "-ec", script], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def tree(root):
    """Each entry outside `.git`: a link's target, a file's bytes and mode, or None for a folder."""

    def entry(path):
        return (
            os.readlink(path)
            if path.is_symlink()
            else (path.read_bytes(), path.stat().st_mode)
            if path.is_file()
            else None
        )

    return {str(path.relative_to(root)): entry(path) for path in root.rglob("*") if ".git" not in path.parts}


def repository(folder, files):
    """A repository on `main`, with the files committed."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    sh(folder, "git init -qb main; git add .; git commit -qm Start")
    return folder
