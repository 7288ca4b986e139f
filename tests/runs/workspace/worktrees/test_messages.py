"""The message of the commit that Harness makes, and the name of its branch."""

import pytest

from runs.workspace.worktrees.messages import commit_message, slug_of, subject_of


@pytest.mark.parametrize(
    ("task", "subject"),
    [
        ("Fix the rounding bug", "Fix the rounding bug"),
        ("please fix the rounding in app.py. It is off by one.", "Fix the rounding in app.py"),
        ("\r\n---\r\n## Support types, e.g. Decimal\r\nDetails", "Support types, e.g. Decimal"),
        ("parse_date fails on leap years", "parse_date fails on leap years"),
        ("word " * 30, "Word" + " word" * 13 + "…"),
        ("修复舍入错误", "修复舍入错误"),
        ("Fix \x1b[2J it", "Fix \\x1b[2J it"),
        ("?!", "Update files"),
    ],
)
def test_the_subject_is_the_tasks_first_sentence(task, subject):
    assert subject_of(task) == subject


@pytest.mark.parametrize(
    ("task", "slug"),
    [
        ("Don't round the café's ../total.lock@{1}", "dont-round-the-cafes-total-lock-1"),
        ("Give Signer a __repr__ that hides the secret key", "give-signer-a-repr-that-hides"),
        ("x" * 50, "x" * 36),
        ("修复舍入错误", ""),
    ],
)
def test_a_branch_is_named_with_the_tasks_first_words(task, slug):
    assert slug_of(task) == slug


def test_the_body_has_the_answer_and_the_rest_of_the_task():
    message = commit_message(task="Fix it. Add a test.", answer="Done. " * 14 + "\n\n    code", run_id="run_1")
    assert message.split("\n\n") == [
        "Fix it",
        "Done. " * 11 + "Done.\nDone. Done.",
        "    code",
        "Task: Fix it. Add a test.",
        "Harness-Run: run_1\n",
    ]
