"""`gym-host check` for toolsets without an environment."""

import time
import uuid
from types import SimpleNamespace

import pytest

import gym_host as gh
from gym_host.testing import check_plugin


def build_plugin(toolset):
    return SimpleNamespace(gym_toolsets=gh.hookimpl(lambda: [toolset]))


def build_store(is_shared):
    shared_state = {}

    class Store:
        def __init__(self):
            self.state = shared_state if is_shared else {}

    return Store


class Note:
    @gh.episode_tool
    async def set_note(self, text: str) -> str:
        """Replace the note."""
        self.state["note"] = text
        return "Saved."

    @gh.episode_tool
    async def get_note(self) -> str:
        """Read the note."""
        return self.state.get("note", "")


class Counter:
    @gh.episode_tool
    async def increment(self) -> str:
        """Count one more."""
        self.state["count"] = self.state.get("count", 0) + 1
        return f"The count is {self.state['count']}."


class Table:
    @gh.episode_tool
    async def insert(self, key: str) -> bool:
        """Return whether the key is new."""
        is_new = key not in self.state
        self.state[key] = True
        return is_new


@pytest.mark.parametrize(("tools", "name"), [(Note, "get_note"), (Counter, "increment"), (Table, "insert")])
def test_state_is_reported_only_if_it_is_shared(tools, name):
    report = check_plugin([build_plugin(type("Tools", (tools, build_store(False)), {}))])
    assert "ok    probe: toolsets keep no state" in report
    with pytest.raises(AssertionError, match=f"FAIL  probe: toolsets keep no state.*\n.*tool {name} "):
        check_plugin([build_plugin(type("Tools", (tools, build_store(True)), {}))])


def test_clock_and_random_id_are_only_a_warning():
    class Clock:
        @gh.episode_tool
        async def get_time(self) -> str:
            """Read the clock."""
            return f"{time.time_ns()} {uuid.uuid4()}"

    assert "warn  probe: toolsets keep no state" in check_plugin([build_plugin(Clock)])


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "anyOf at its top level"),
        ({"properties": {"a": {"anyOf": [{"type": ["array", "null"]}]}}}, "array without"),
        ({"properties": {"filter[id]": {"type": "string"}}}, r"parameter 'filter\[id\]'"),
        ({"properties": {"a": {"$ref": "#/$defs/Missing"}}}, "does not resolve"),
        ({"properties": {}, "required": ["a"]}, "requires 'a'"),
        ({"properties": {"not": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": "array", "items": {}}}}, None),
    ],
)
def test_schema_that_model_servers_refuse_fails(schema, expected):
    class Tools(gh.TaskToolset):
        def __init__(self):
            super().__init__([{"name": "find", "description": "Find.", "parameters": schema}], lambda *_: "None.")

    if expected is None:
        assert "ok    probe: tool names and schemas" in check_plugin([build_plugin(Tools)])
        return
    with pytest.raises(AssertionError, match=f"schema of tool find .*{expected}"):
        check_plugin([build_plugin(Tools)])
