"""Conversion of BFCL's function docs to the tools that its harness sends to an OpenAI-compatible model."""

import functools
from typing import Any

from gym_host import ToolSpec
from gym_host_bfcl import upstream


def convert_functions(functions: list[dict[str, Any]], *, with_hint: bool = True) -> list[ToolSpec]:
    """Convert types and dotted names with the upstream code. `with_hint` adds its note that the syntax is Python."""
    if with_hint:
        entry = {"id": "simple_python_0", "function": [dict(function) for function in functions]}
        functions = upstream.load_module("utils").add_language_specific_hint_to_function_doc([entry])[0]["function"]
    converter = upstream.load_module("model_handler.utils")
    tools = converter.convert_to_tool(functions, converter.GORILLA_TO_OPENAPI, converter.ModelStyle.OPENAI_RESPONSES)
    return [ToolSpec(tool["name"], tool["description"], tool["parameters"]) for tool in tools]


def get_backend_specs(classes: list[str], delayed_names: list[str]) -> list[ToolSpec]:
    """Return the tools of the backend `classes`. As upstream, `delayed_names` come last and have no hint."""
    specs_without_hint = {
        name: spec for class_name in classes for name, spec in _get_class_specs(class_name, False).items()
    }
    initial_specs = [
        spec
        for class_name in classes
        for name, spec in _get_class_specs(class_name, True).items()
        if name not in delayed_names
    ]
    return initial_specs + [specs_without_hint[name] for name in delayed_names if name in specs_without_hint]


@functools.cache
def _get_class_specs(class_name: str, with_hint: bool) -> dict[str, ToolSpec]:
    file = upstream.load_module("constants.executable_backend_config").MULTI_TURN_FUNC_DOC_FILE_MAPPING[class_name]
    return {
        spec.name: spec
        for spec in convert_functions(upstream.read_rows(f"multi_turn_func_doc/{file}"), with_hint=with_hint)
    }
