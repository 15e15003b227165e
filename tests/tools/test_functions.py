"""Plain functions as tools: their schemas, their arguments, and what the closures of one function share."""

import dataclasses
import datetime
import enum
import functools
import threading
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from gym_host import ConfigurationError, Host, TaskToolset, ToolArgumentsError, environment, episode_tool
from gym_host.tools import signatures
from gym_host.tools.docstrings import split_docstring
from gym_host.tools.typed import as_toolsets
from helpers.strategies import json_values


def spec(function):
    return as_toolsets(function)[0].specs()[0]


async def call(function, /, **arguments):
    [toolset] = as_toolsets(function)
    return (await toolset.call(toolset.specs()[0].name, arguments)).output


class Unit(enum.Enum):
    CELSIUS = "C"


class Place(BaseModel):
    city: str


def forecast(
    place: Place,
    day: Annotated[datetime.date, "Which day."],
    unit: Unit = Unit.CELSIUS,
    *,
    hours: int = Field(3, le=24, description="How many."),
    schema: Annotated[str | None, Field(max_length=3)] = None,
    _secret="hidden",
):
    """Tell the weather.

    Args:
        place: Where, with
            the city.
        day: Overruled.

    Returns:
        A report.
    """
    return place.city, day, unit, hours, schema, _secret


async def test_types_defaults_and_descriptions_reach_the_model_and_the_function():
    tool = spec(forecast)
    properties = tool.parameters["properties"]
    assert (tool.description, tool.parameters["required"]) == (
        "Tell the weather.\n\nReturns:\n    A report.",
        ["place", "day"],
    )
    assert {name: (item.get("description"), item.get("default", "none")) for name, item in properties.items()} == {
        "place": ("Where, with the city.", "none"),
        "day": ("Which day.", "none"),
        "unit": (None, "C"),
        "hours": ("How many.", 3),
        "schema": (None, None),
    }
    arguments = {"place": {"city": "Lima"}, "day": "2026-01-02"}
    assert await call(forecast, **arguments) == ("Lima", datetime.date(2026, 1, 2), Unit.CELSIUS, 3, None, "hidden")
    for wrong in ({"hours": 25}, {"schema": "long"}, {"_secret": "x"}, {"units": "C"}, {"day": None}):
        with pytest.raises(ToolArgumentsError, match=f"^{min(wrong)}: "):
            await call(forecast, **{**arguments, **wrong})


@given(st.dictionaries(st.sampled_from(["a", "b", "c", "field_0"]), json_values()))
def test_valid_arguments_are_accepted_and_invalid_ones_raise_only_tool_arguments_error(arguments):
    async def tool(a: int, b: list[str] | None = None, c: bool = False):
        return a

    [toolset] = as_toolsets(tool)
    try:
        toolset.call("tool", arguments).send(None)
    except StopIteration as returned:
        assert type(returned.value.output) is int
    except ToolArgumentsError:
        is_whole = type(arguments.get("a")) is int
        assert not (is_whole and jsonschema.Draft202012Validator(spec(tool).parameters).is_valid(arguments))


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    a (int): First\n        one.\n    b: Second.",
        "Parameters:\n- a: First one.\n- `b`: Second.",
        "Parameters\n----------\na : int\n    First\n    one.\nb\n    Second.",
        ":param a: First\n    one.\n:type a: int\n:param int b: Second.",
    ],
)
@pytest.mark.parametrize("rest", ["", "\n\nReturns\n-------\na\n    The sum.", "\n\nNote:\n    a: not an argument."])
def test_each_style_of_docstring_describes_the_arguments(section, rest):
    assert split_docstring(f"Add.\n\n{section}{rest}", ["a", "b"]) == (
        f"Add.{rest}",
        {"a": "First one.", "b": "Second."},
    )


def create_closure(step, options=("a", "b"), most=9):
    def add(by: Annotated[int, Field(le=most)] = step, to: Literal[options] = "a", log: list[int] = []):  # noqa: B006
        log.append(by)
        return log

    return add


async def test_closures_share_the_validator_but_not_defaults(monkeypatch):
    spec(create_closure(0))
    monkeypatch.setattr(signatures, "TypeAdapter", None)
    one, two = create_closure(1), create_closure(2)
    assert [spec(item).parameters["properties"]["by"]["default"] for item in (one, two)] == [1, 2]
    assert [await call(item) for item in (one, two, one)] == [[1], [2], [1]]


async def test_closures_do_not_share_defaults_that_compare_equal():
    def giving(default):
        def give(value: float = default):
            return value

        return give

    for default in (1, 1.0, True, 2):
        assert repr(spec(giving(default)).parameters["properties"]["value"]["default"]) == repr(default)
        assert await call(giving(default)) is default


@dataclasses.dataclass
class Basket:
    items: list[int]


EMPTY = Basket([])


async def test_no_change_to_a_mutable_default_reaches_another_call_or_closure():
    def filling(start):
        def fill(basket: Basket = EMPTY, more: list[int] = Field(default=start)):  # noqa: B008
            basket.items.append(1)
            return basket.items + more

        return fill

    first = [5]
    assert await call(filling(first)) == [1, 5]
    first.append(7)
    assert await call(filling([5])) == [1, 5]


def test_string_annotation_of_a_local_does_not_resolve_to_a_global():
    Unit = Literal["F"]  # noqa: F841

    def convert(unit: "Unit"): ...  # noqa: UP037

    with pytest.raises(ConfigurationError, match=r"tool convert: .*local name 'Unit'.*__future__"):
        spec(convert)


async def test_single_model_parameter_may_have_any_name():
    class Old:
        @episode_tool
        async def visit(self, _place: Place = None):
            return _place.city

    assert await call(Old(), city="Lima") == "Lima"


async def test_episode_specific_type_is_not_shared_between_episodes():
    for options in (("a", "b"), ("b", "a"), ("a", "c")):
        assert spec(create_closure(1, options)).parameters["properties"]["to"]["enum"] == list(options)
    assert await call(create_closure(1, most=9), by=5) == [5]
    with pytest.raises(ToolArgumentsError, match="less than or equal to 4"):
        await call(create_closure(1, most=4), by=5)


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


class Shelf:
    @episode_tool
    async def take(self, title: str, copies: int = 1):
        return [title] * copies

    def unmarked(self, number: int):
        return threading.current_thread().name


async def test_functions_objects_and_toolsets_are_served_together():
    @logged
    async def double(number: int):
        return 2 * number

    @logged
    def whole(place: Place):
        return place.city

    def scale(state, number: int, factor: int):
        return state + number * factor

    loose = TaskToolset(
        [{"name": "loose", "parameters": {"required": ["x"]}}], lambda _, arguments: arguments, validate=False
    )

    @environment(tasks=[{"prompt": "Go."}])
    async def mixed(episode):
        tools = [double, whole, functools.partial(scale, 100, factor=3), Shelf(), Shelf().unmarked, loose]
        await (await episode.agent(tools=tools)).respond()

    async with Host([mixed]) as host:
        episode = await host.open_episode()
        for name, arguments, output in [
            ("double", {"number": "4"}, 8),
            ("whole", {"city": "Lima"}, "Lima"),
            ("scale", {"number": 2}, 106),
            ("take", {"title": "Emma", "copies": 2}, ["Emma", "Emma"]),
            ("unmarked", {"number": 1}, "gym-host-tool"),
            ("loose", {"y": 1}, {"y": 1}),
        ]:
            assert (await episode.call(name, arguments)).output == output
        assert (await episode.call("scale", {"number": 2, "factor": 9})).is_error


def untyped(a: int, b=1): ...
def starred(*numbers: int): ...
def open_ended(**options: str): ...
def positional(a: int, /): ...
def opaque(a: int, lock: threading.Thread): ...
def callback(a: int, then: functools.partial): ...
def unresolved(a: Missing): ...  # noqa: F821
def streaming(a: int):
    yield a


@pytest.mark.parametrize(
    ("tool", "words"),
    [
        (untyped, "tool untyped .* argument b has no type; write one"),
        (starred, r"tool starred .*\*numbers.*take a list"),
        (open_ended, r"tool open_ended .*\*\*options.*name each"),
        (positional, "tool positional .*remove the /"),
        (opaque, "tool opaque .*argument lock has no JSON Schema.*use types"),
        (callback, "tool callback .*argument then has no JSON Schema"),
        (unresolved, "tool unresolved: name 'Missing'.*module level"),
        (streaming, "tool streaming .*return a list"),
        (lambda a: a, "with def"),
        (Shelf, r"write Shelf\(...\)"),
        ({"name": "x"}, "TaskToolset"),
    ],
)
def test_a_signature_that_cannot_be_served_is_named_with_the_fix(tool, words):
    with pytest.raises(ConfigurationError, match=words):
        as_toolsets([tool])


async def test_the_bound_methods_of_one_class_share_their_schema_but_not_their_object():
    @dataclasses.dataclass
    class Jar:
        count: int

        def add(self, more: int = 1) -> int:
            """Add to it."""
            return self.count + more

    first, second = Jar(1).add, Jar(10).add
    assert spec(first) is spec(second)
    assert (await call(first), await call(second, more=2)) == (2, 12)
