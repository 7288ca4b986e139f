"""A moment of what `make fuzz` does at length."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_site.text import clean
from tests.fuzz.targets import SEEDS

PIECES = st.text(max_size=8) | st.sampled_from(["null", "[]", "{}", "-1", "1e999", "9" * 5000, '"', "\n", "\\", "."])


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
def test_damaged_input_is_read_or_refused(target):
    @settings(derandomize=True, deadline=None, database=None, max_examples=50)
    @given(st.sampled_from(SEEDS[target]), st.integers(0, 200), st.integers(0, 8), PIECES)
    def check(seed, start, length, piece):
        start %= len(seed)
        runner.run(target(clean(seed[:start] + piece + seed[start + length :])))

    with asyncio.Runner() as runner:
        for seed in SEEDS[target]:
            runner.run(target(seed))
        check()
