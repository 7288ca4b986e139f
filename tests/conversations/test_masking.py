"""What is sent of tool outputs: cut to fit, and masked when old."""

import random
from itertools import pairwise

import pytest

from conversations.masking import Recall, outputs_shorten
from conversations.messages import ToolCall, Turn, Usage
from conversations.tokens import tokens_estimate, tokens_used
from tests.conversations.test_wires import PNG, user

WITH_READ = Recall(True, {"read", "grep"}, ("skill",))
WITHOUT_READ = Recall(False, {"grep"})
TEXT = "".join(f"line {number}\n" for number in range(1, 1001))


def step(number, *outputs, tool="read", **result):
    calls = tuple(ToolCall(f"call_{number}_{n}", tool, f'{{"path":"{number}.py"}}') for n in range(len(outputs)))
    results = (Turn(role="tool", call_id=c.id, content=text, **result) for c, text in zip(calls, outputs, strict=True))
    return [Turn(role="assistant", tool_calls=calls, usage=Usage(1_000_000)), *results]


def oldest(tool, recall, **result):
    later = [turn for number in range(1, 40) for turn in step(number, TEXT, tool="grep")]
    return outputs_shorten([user("Go."), *step(0, TEXT, tool=tool, **result), *later], 1_000_000, recall)[2]


@pytest.mark.parametrize(
    ("tool", "recall", "advice"),
    [
        ("read", WITH_READ, "Repeat the call"),
        ("grep", WITHOUT_READ, "Repeat the call"),
        ("grep", WITH_READ, 'read {"path": "output:call_0_0"} shows it.'),
        ("bash", WITH_READ, 'read {"path": "output:call_0_0"} shows it, so do not repeat the call'),
    ],
)
def test_an_old_output_becomes_a_line_that_says_what_it_was_and_how_to_get_it(tool, recall, advice):
    line = oldest(tool, recall).content
    assert line.startswith(f'[Old output left out: {tool} {{"path":"0.py"}}, 8,893 characters. {advice}')


@pytest.mark.parametrize(("tool", "recall"), [("skill", WITH_READ), ("bash", WITHOUT_READ)])
def test_instructions_and_output_that_cannot_be_read_again_are_not_masked(tool, recall):
    assert oldest(tool, recall).content == TEXT


def test_an_old_image_is_left_out_too():
    assert oldest("read", WITH_READ, images=(PNG,)).images == ()


def test_a_steps_outputs_share_the_space_and_a_cut_one_gives_the_offset_of_the_rest():
    _, small, *large = outputs_shorten(step(0, "short", TEXT, TEXT, tool="bash"), 4000, WITH_READ)
    assert small.content == "short"
    for turn in large:
        start, _, end = turn.content.partition("\n[A part of ")
        assert f'"offset": {int(start.split()[-1]) + 1}}}' in end
        assert end.endswith("line 1000\n")


@pytest.mark.parametrize("room", [4000, 30_000, 1_000_000])
def test_in_any_run_outputs_fit_none_is_masked_unread_and_what_was_sent_changes_only_in_batches(room):
    chance, history, requests = random.Random(room), [user("Go.")], []
    for number in range(60):
        sizes = chance.choices([10, 800, 3000, 9000, 40_000], k=chance.randint(1, 3))
        history += step(number, *(chance.choice(["é\n", "x", "words and\n"]) * (size // 3) for size in sizes))
        requests.append(sent := outputs_shorten(history, room, WITH_READ))
        assert not any(turn.content.startswith("[Old") for turn in sent[-len(sizes) :])
        large = [size for turn in sent if (size := tokens_estimate(turn)) >= 150]
        assert sum(large) < 0.8 * room
    batches = 0
    for before, after in pairwise(requests):
        freed = sum(map(tokens_estimate, before)) - sum(map(tokens_estimate, after[: len(before)]))
        if [turn.content for turn in before] != [turn.content for turn in after[: len(before)]]:
            batches += 1
            assert freed > min(room / 10, 30_000)
            assert tokens_used(after) < 1_000_000, "A size from before the batch would cause a summary."
    assert batches
