"""The builder, the judge and the meter, with no network. `make eval EVAL=--prove` tests them on the real tasks."""

import json
import subprocess
import sys
from random import Random

import pytest

from conversations.messages import Usage
from tests.eval import judge, mutations, packages, tasks
from tests.eval.meter import usage_of

SHOP = packages.Package("shop", "1", ".py", ("*",), "tests", "bug")
FILES = {
    "cart.py": b"from prices import with_fee\n\n\ndef total(price):\n    return with_fee(price)\n",
    "prices.py": b"def with_fee(price):\n    return price + 5\n",
    "pytest.ini": b"[pytest]\npythonpath = .\n",
    "tests/test_import.py": b"def test_it_imports():\n    import cart\n",
    "tests/test_fee.py": b"from prices import with_fee\n\n\ndef test_none():\n    assert with_fee(0) == 5\n\n\n"
    b"def test_a_hundred():\n    assert with_fee(100) == 105\n",
}


def with_this_python(folder, _program, *arguments, **_):
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True)


def test_a_built_task_hides_its_failing_tests_and_code_fitted_to_its_example_fails(monkeypatch):
    monkeypatch.setattr(judge, "confined", with_this_python)
    for module in (judge, tasks):
        monkeypatch.setattr(module, "files_of", lambda _: FILES)

    task = tasks.task_build(SHOP, "shop/bug-1", seed=1)

    assert task.files["prices.py"].endswith(b"price - 5\n")
    assert "tests/test_fee.py" not in task.files
    assert "with_fee(0) == 5" in task.prompt
    assert "105" not in task.prompt
    fitted = {"prices.py": b"def with_fee(price):\n    return 5\n", "tests/test_fee.py": b""}
    assert not judge.is_solved(task, task.files | fitted)


def test_a_rename_reaches_the_source_and_the_tests():
    [mutation] = mutations.rename(SHOP, FILES, Random(1))

    assert set(mutation.changed) == {"cart.py", "prices.py", "tests/test_fee.py"}
    assert {path: data.replace(b"do_with_fee", b"with_fee") for path, data in mutation.changed.items()} == {
        path: FILES[path] for path in mutation.changed
    }
    assert not any(b" with_fee" in data for data in mutation.changed.values())


CHAT = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 60}}
RESPONSES = {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 60}}
MESSAGES = {"input_tokens": 40, "output_tokens": 7, "cache_read_input_tokens": 60}


@pytest.mark.parametrize(
    ("whole", "events"),
    [
        (CHAT, [{"usage": None}, {"usage": CHAT}]),
        (RESPONSES, [{"response": {"usage": None}}, {"response": {"usage": RESPONSES}}]),
        (MESSAGES, [{"message": {"usage": MESSAGES | {"output_tokens": 1}}}, {"usage": {"output_tokens": 7}}]),
    ],
    ids=["chat", "responses", "messages"],
)
def test_a_reply_counts_the_same_whether_it_is_streamed_or_not(whole, events):
    streamed = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"

    assert usage_of(streamed.encode()) == usage_of(json.dumps({"usage": whole}).encode()) == Usage(100, 7, 60)
