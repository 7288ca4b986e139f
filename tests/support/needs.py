import os
import shutil

import pytest


def need(condition, what):
    """Skip on a laptop that lacks something; CI must have it."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_program(name):
    need(shutil.which(name), name)
    return shutil.which(name)
