"""Tools that come from a task: their definition formats, and malformed schemas."""

import asyncio
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gym_host import ConfigurationError, ModelClient, ModelSettings, TaskToolset, ToolArgumentsError, ToolSpec
from gym_host.testing import ScriptedModel
from helpers.strategies import json_values

SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}
NAMED = {"name": "get_order", "description": "Look it up."}


def echo(name, arguments):
    return [name, arguments]


def check_arguments(schema, arguments):
    asyncio.run(TaskToolset([{"name": "f", "parameters": schema}], echo).call("f", arguments))


@pytest.mark.parametrize(
    "definitions",
    [
        [{"type": "function", **NAMED, "parameters": SCHEMA}],
        [{"type": "function", "function": {**NAMED, "parameters": SCHEMA}}],
        [{**NAMED, "inputSchema": SCHEMA}],
        [{**NAMED, "input_schema": SCHEMA}],
        json.dumps([{**NAMED, "parameters": SCHEMA}]),
    ],
)
async def test_every_definition_format_gives_the_same_spec(definitions):
    toolset = TaskToolset(definitions, echo)
    assert toolset.specs() == [ToolSpec("get_order", "Look it up.", SCHEMA)]
    assert (await toolset.call("get_order", {"id": 7})).output == ["get_order", {"id": 7}]
    with pytest.raises(ToolArgumentsError, match="id: 'x' is not of type 'integer'"):
        await toolset.call("get_order", {"id": "x"})


@pytest.mark.parametrize(
    "definitions", [[{"type": "web_search"}], [7], {"name": "a"}, [{"name": "a", "parameters": 7}]]
)
def test_invalid_definition_is_named_in_the_error(definitions):
    with pytest.raises(ValueError, match="tool definition"):
        TaskToolset(definitions, echo)


@pytest.mark.parametrize("name", ["math.factorial", "查询天气", "a/b c", "x" * 100])
async def test_the_handler_gets_the_name_that_the_task_gave(name):
    toolset = TaskToolset([{"name": name}], echo)
    [spec] = toolset.specs()
    assert spec.name != name == spec.description
    assert (await toolset.call(spec.name, {})).output == [name, {}]


@pytest.mark.parametrize("names", [("a.b", "a_b"), ("a_b", "a.b"), ("a.b", "a/b")])
def test_two_tools_with_one_served_name_are_refused(names):
    with pytest.raises(ConfigurationError, match=f"'{names[1]}' clashes with tool '{names[0]}'.* served as 'a_b'"):
        TaskToolset([{"name": name} for name in names], echo)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "float"}, {"type": "number"}),
        ({"type": "dict", "properties": {"type": {"type": "String"}}}, {"properties": {"type": {"type": "string"}}}),
        ({"type": "tuple", "items": {"type": "long"}}, {"type": "array", "items": {"type": "integer"}}),
        ({"type": "List[int]"}, {"type": "array", "items": {}}),
        ({"type": ["str", "None"]}, {"type": ["string", "null"]}),
        ({"type": "any", "default": {"type": "dict"}}, {"default": {"type": "dict"}}),
    ],
)
async def test_python_and_java_types_reach_the_model_as_json_types_and_constrain_nothing(schema, expected):
    tool = {"name": "f", "parameters": {"type": "dict", "properties": {"a": schema}}}
    async with ScriptedModel(["Hi."]) as model, ModelClient(ModelSettings(url=model.url)) as client:
        await client.create("Hi", tools=[{"type": "function", **tool}])
    expected = {"type": "object", **expected} if "properties" in expected else expected
    assert model.requests[0]["tools"][0]["function"]["parameters"] == {"type": "object", "properties": {"a": expected}}
    assert (await TaskToolset([tool], echo).call("f", {"a": True})).output == ["f", {"a": True}]


async def test_a_local_ref_is_followed_and_a_remote_one_is_never_fetched():
    fetches = []
    async with await asyncio.start_server(lambda *streams: fetches.append(streams), "127.0.0.1", 0) as server:
        remote = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/schema.json"
        schema = {"properties": {"a": {"$ref": remote}, "b": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "number"}}}
        with pytest.raises(ToolArgumentsError, match=r"^b: 'x' is not of type 'number'$"):
            await asyncio.to_thread(check_arguments, schema, {"a": 1, "b": "x"})
    assert fetches == []


def test_invalid_keywords_are_ignored_and_valid_ones_are_enforced():
    schema = {"properties": {"a": {"type": "str", "required": True, "pattern": "("}, "b": {"type": "integer"}}}
    with pytest.raises(ToolArgumentsError, match=r"^b: "):
        check_arguments(schema, {"a": 1, "b": "x"})


KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "required", "items", "enum", "$ref", "$id", "$schema"),
        *("anyOf", "not", "pattern", "minimum", "multipleOf", "a", "patternProperties"),
    ]
)
VALUES = st.sampled_from(["object", "integer", "string", "#", "#/properties/a", "#/required/x", "a", "(", "//["])


@example({"$schema": "//["}, None)
@example({"$id": "a", "$ref": "//["}, None)
@given(st.dictionaries(KEYWORDS, json_values(KEYWORDS, VALUES), max_size=4), json_values(KEYWORDS, VALUES))
def test_any_schema_accepts_or_rejects_and_raises_nothing_else(schema, value):
    for whole in (schema, {"properties": {"a": schema}}):
        try:
            check_arguments(whole, {"a": value})
        except ToolArgumentsError as error:
            assert 0 < len(str(error)) < 2000
