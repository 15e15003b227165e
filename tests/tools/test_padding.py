"""Null padding in tool definitions, as Arrow writes it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import TaskToolset
from helpers.null_padding import pad_with_nulls

NAMES = st.sampled_from(["id", "city", "default", "const", "enum", "type", "properties"])
LEAVES = st.fixed_dictionaries(
    {"type": st.sampled_from(["string", "integer"])},
    optional={"default": st.just("a"), "const": st.just("a"), "enum": st.just(["a"]), "title": st.just("A")},
)


def served(properties):
    (spec,) = TaskToolset([{"name": "f", "parameters": {"type": "object", "properties": properties}}], print).specs()
    return spec.parameters["properties"]


def objects(schemas):
    members = {"type": st.just("object"), "properties": st.dictionaries(NAMES, schemas, max_size=3)}
    return st.fixed_dictionaries(members, optional={"required": st.lists(NAMES, max_size=1)})


def containers(schemas):
    arrays = st.fixed_dictionaries({"type": st.just("array"), "items": schemas})
    return objects(schemas) | arrays | st.fixed_dictionaries({"anyOf": st.lists(schemas, min_size=1, max_size=2)})


@given(st.lists(objects(st.recursive(LEAVES, containers, max_leaves=4)), min_size=2, max_size=3))
def test_padded_definitions_give_the_tools_that_the_plain_ones_do(schemas):
    flat = [{"name": f"t{number}", "parameters": schema} for number, schema in enumerate(schemas)]
    definitions = [{"type": "function", "function": flat[0]}, *flat[1:]]
    assert [spec.parameters for spec in TaskToolset(pad_with_nulls(definitions), print).specs()] == schemas


@pytest.mark.parametrize(
    "schema",
    [
        {"type": ["string", "null"], "default": None},
        {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        {"type": "string", "nullable": True, "default": None},
        {"enum": ["a", None], "default": None},
        {"enum": [{"a": None}]},
        {"type": "null", "const": None},
        {"const": None},
        {"description": "Anything.", "default": None},
    ],
)
def test_null_that_the_schema_allows_is_kept(schema):
    assert served({"a": schema, "b": None}) == {"a": schema}


@pytest.mark.parametrize(
    ("schema", "plain"),
    [
        ({"type": "string", "default": None, "const": None}, {"type": "string"}),
        ({"type": ["string", "null"], "const": None}, {"type": ["string", "null"]}),
        ({"type": None, "const": None, "default": None}, {}),
        ({"type": "object", "default": {"a": 1, "b": None}}, {"type": "object", "default": {"a": 1}}),
    ],
)
def test_null_that_the_schema_does_not_allow_is_removed(schema, plain):
    assert served({"a": schema}) == {"a": plain}
