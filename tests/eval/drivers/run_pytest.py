"""run_pytest.py FOLDER RESULTS: run the folder's tests, and write what became of each as JSON."""

import inspect
import json
import os
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest

results = {}


class Recorder:
    def pytest_runtest_makereport(self, item, call):
        result = results.setdefault(item.nodeid, {"file": item.nodeid.partition("::")[0], "source": "", "error": ""})
        if call.excinfo:  # A skip too, so that skipping a test does not pass it.
            result["error"] = call.excinfo.exconly()
            result["source"] = source_of(item)


def source_of(item):
    source = textwrap.dedent(inspect.getsource(item.function))
    source = source[source.index("def ") :]  # The decorators would give away the other cases.
    return f"# With {item.callspec.params}\n{source}" if hasattr(item, "callspec") else source


folder, output = sys.argv[1:]
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
pytest.main([folder, "-q", "--tb=no", "--continue-on-collection-errors", "-p", "no:cacheprovider"], [Recorder()])
# The cases of a test are numbered, since their own ids can differ from one process to the next.
counts, numbered = Counter(), {}
for name, result in results.items():
    counts[test := name.partition("[")[0]] += 1
    numbered[f"{test}#{counts[test]}"] = result
Path(output).write_text(json.dumps(numbered))
