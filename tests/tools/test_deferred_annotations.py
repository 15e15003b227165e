"""Tools whose annotations Python evaluates only when the host reads them."""

from typing import TYPE_CHECKING, Literal

import pytest

from gym_host import ConfigurationError, episode_tool
from gym_host.tools.typed import as_toolsets

if TYPE_CHECKING:
    from sqlite3 import Connection, Row

CHOICES = [("a", "b"), ("c", "d")]


def get_choices(tools):
    return [
        tuple(spec.parameters["properties"]["choice"]["enum"])
        for toolset in as_toolsets(tools)
        for spec in toolset.specs()
    ]


def define_in_loop():
    tools = []
    for options in CHOICES:

        def pick(choice: Literal[options]): ...

        tools.append(pick)
    return tools


def define_methods_in_loop():
    tools, remaining = [], list(CHOICES)
    while remaining:
        kind = Literal[remaining.pop()]

        class Picker:
            @episode_tool
            def pick(self, choice: kind): ...

        tools.append(Picker())
    return tools


def define_before_reassignment():
    options = CHOICES[0]

    def pick(choice: Literal[options]): ...

    options = CHOICES[1]
    return [pick]


@pytest.mark.parametrize("define", [define_in_loop, define_methods_in_loop, define_before_reassignment])
def test_reassigned_variable_is_an_error_that_names_the_tool(define):
    with pytest.raises(
        ConfigurationError, match=r"tool (Picker.)?pick .* argument choice uses the variable '(options|kind)'"
    ):
        get_choices(define())


def test_loop_in_the_running_function_is_an_error():
    tools = []
    for options in CHOICES:

        def pick(choice: Literal[options]): ...

        tools.append(pick)

    with pytest.raises(ConfigurationError, match="function that takes options as an argument"):
        get_choices(tools)


def test_factory_gives_each_tool_its_own_options():
    def make_tool(options):
        def pick(choice: Literal[options]): ...

        return pick

    assert get_choices([make_tool(options) for options in CHOICES]) == CHOICES


def test_variable_that_the_loop_does_not_assign_is_allowed():
    options, tools = CHOICES[0], []
    for name in ("first", "second"):

        def pick(choice: Literal[options], _name=name): ...

        tools.append(pick)

    assert get_choices(tools) == [options, options]


def test_tool_that_is_served_before_the_reassignment_is_allowed():
    for options in CHOICES:

        def pick(choice: Literal[options]): ...

        assert get_choices([pick]) == [options]
    options = None


async def test_types_that_the_schema_does_not_need_may_be_unresolved():
    def query(choice: Literal["a", "b"], _connection: Connection | None = None) -> Row:
        return choice

    class Database:
        @episode_tool
        async def query(self, choice: Literal["a", "b"]) -> list[Row]:
            return choice

    assert get_choices([query, Database()]) == [CHOICES[0]] * 2
    assert [(await toolset.call("query", {"choice": "a"})).output for toolset in as_toolsets([query, Database()])] == [
        "a",
        "a",
    ]
