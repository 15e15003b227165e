"""Arbitrary JSON arguments are graded without an exception."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_host import Turn
from gym_host_bfcl import guards, single_turn
from gym_host_bfcl.backends import BACKEND_CLASSES, Backends
from gym_host_bfcl.definitions import get_backend_specs
from gym_host_bfcl.tasks import BFCLTask, read_tasks

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=40)


@pytest.fixture(scope="module")
def tasks():
    return [BFCLTask(**row) for category in ("parallel_multiple", "live_simple") for row in read_tasks(category)][::5]


@SEEDED
@given(value=JSON)
def test_list_of_arbitrary_json_is_graded_as_wrong_argument(tasks, value):
    for task in tasks:
        (name, arguments), *others = single_turn.get_gold_calls(task)
        for key in arguments:
            calls = [(name, {**arguments, key: [value, "never right"]}), *others]
            output = [{"type": "function_call", "name": tool, "arguments": json.dumps(args)} for tool, args in calls]
            error = single_turn.get_error_type(task, Turn("", output, [], False))
            assert error is not None, task.task_id


@SEEDED
@given(values=st.lists(JSON | st.sampled_from(["a", "b", ".", ".."]), min_size=7, max_size=7))
def test_every_backend_method_returns_text(values):
    async def call_all():
        backends = Backends(list(BACKEND_CLASSES), {}, long_context=True)
        for spec in get_backend_specs(list(BACKEND_CLASSES), []) * 2:
            if spec.name not in guards.UNBOUNDED_MATH:
                result = await backends.call(spec.name, dict(zip(spec.parameters["properties"], values, strict=False)))
                assert isinstance(result.output, str)

    asyncio.run(call_all(), debug=False)
