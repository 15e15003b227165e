import datetime
import enum
import functools
import threading

import pytest
from pydantic import BaseModel

from gym_host import ConfigurationError, ToolArgumentsError, ToolResult, TypedToolset, episode_tool


class Query(BaseModel):
    text: str


class Base:
    @episode_tool
    async def search(self, arguments: Query):
        """Search the shelf.

        Finds one book.
        """
        return [arguments.text]


class Library(Base):
    @episode_tool
    def thread_name(self):
        return threading.current_thread().name

    def unmarked(self):
        return "not a tool"


async def test_marked_methods_are_the_tools():
    toolset = TypedToolset(Library())
    search, thread_name = toolset.specs()
    assert (search.name, search.description) == ("search", "Search the shelf.\n\nFinds one book.")
    assert search.parameters == Query.model_json_schema()
    assert thread_name.parameters == {"type": "object", "properties": {}}
    assert search is TypedToolset(Library()).specs()[0]
    assert await toolset.call("search", {"text": "Emma"}) == ToolResult(["Emma"])
    assert (await toolset.call("thread_name", {})).output != threading.current_thread().name
    with pytest.raises(ToolArgumentsError, match="text: Field required"):
        await toolset.call("search", {})


class Loose:
    @episode_tool
    async def search(self, text):
        return text


@pytest.mark.parametrize(
    ("obj", "words"),
    [
        (Loose(), "Loose.search cannot be served: its argument text has no type"),
        (Library, r"write Library\(...\)"),
        (object(), "mark its methods with @episode_tool"),
    ],
)
def test_invalid_toolset_error_names_the_fix(obj, words):
    with pytest.raises(ConfigurationError, match=words):
        TypedToolset(obj)


class Unit(enum.Enum):
    CELSIUS = "C"


class Reading(BaseModel, strict=True):
    unit: Unit
    day: datetime.date
    place: tuple[int, int]


def wrap_synchronously(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


async def test_a_strict_model_takes_json_and_a_plain_decorator_may_wrap_an_async_tool():
    class Tools:
        @episode_tool
        @wrap_synchronously
        async def read(self, arguments: Reading) -> list:
            return [arguments.unit.name, arguments.day.year, arguments.place]

    result = await TypedToolset(Tools()).call("read", {"unit": "C", "day": "2026-01-02", "place": [1, 2]})
    assert result.output == ["CELSIUS", 2026, (1, 2)]
