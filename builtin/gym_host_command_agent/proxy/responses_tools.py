"""Converts the tools, calls and results of a Responses request to plain functions, and the model's calls back.

Few servers support namespaces, free-form (`custom`) tools, tool search, or tools that are declared in input items.
"""

from typing import Any

from gym_host.models.items import Item, function_call, function_output, message
from gym_host.serialization import decode, encode, is_object
from gym_host_command_agent.proxy.calls import ModelCall, get_field, get_object_list

_CUSTOM_TOOL_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_DEFAULT_NAMESPACE = "functions"
_TOOL_SEARCH = "tool_search"
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")


def add_tools(call: ModelCall, body: Item, input_items: list[Item]) -> None:
    """Fill `call.tools` and `call.client_tools`. A later declaration of a name replaces the earlier one."""
    tools: dict[str | int, Item] = {}
    for parent in (body, *(item for item in input_items if item.get("type") in _ITEMS_WITH_TOOLS)):
        for tool, namespace in _list_tools(parent):
            kind = tool.get("type")
            if kind in ("function", "custom") or (kind == _TOOL_SEARCH and tool.get("execution") == "client"):
                function = _convert_tool(call, tool, namespace)
                tools[function["name"]] = function
            elif kind != _TOOL_SEARCH:  # the provider's search has nothing to find, since no tool stays deferred
                tools[len(tools)] = tool
    call.tools = list(tools.values())


def get_function_name(declaration: Item) -> str:
    name, namespace = get_field(declaration, "name", str), get_field(declaration, "namespace", str, "")
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace.removesuffix('__')}__{name}"


def to_plain_item(item: Item) -> Item | None:
    """Return the item as a message, a function call or its output if it has such a form. `None` omits it."""
    match item.get("type"):
        case "custom_tool_call":
            arguments = encode({"input": item.get("input")}).decode()
            return function_call(get_function_name(item), arguments, item.get("call_id"))
        case "custom_tool_call_output":
            return function_output(item.get("call_id", ""), item.get("output", ""))
        case "function_call" if "namespace" in item:
            return {**_remove_key(item, "namespace"), "name": get_function_name(item)}
        case "tool_search_call" if item.get("execution") != "server":
            query = item.get("arguments")
            arguments = query if isinstance(query, str) else encode(query).decode()
            return function_call(_TOOL_SEARCH, arguments, item.get("call_id"))
        case "tool_search_output" if item.get("execution") != "server":
            names = [get_function_name({**tool, "namespace": namespace}) for tool, namespace in _list_tools(item)]
            text = f"These tools are loaded: {', '.join(names)}." if names else "No tool was found."
            return function_output(item.get("call_id", ""), text)
        case "agent_message":  # between Codex's subagents, which label the model's plain text as encrypted
            texts = (
                str(part.get("text", part.get("encrypted_content", ""))) for part in get_object_list(item, "content")
            )
            return message("user", "\n".join(texts))
        case "additional_tools" | "configuration_update" | "tool_search_call" | "tool_search_output":
            return None
    return item


def to_client_call(item: Item, client_tool: Item) -> Item:
    """Return the model's function call in the form of the tool that the agent declared."""
    item = {**item, **client_tool}
    if item["type"] == "function_call":
        return item
    arguments = item.pop("arguments")
    parsed = decode(arguments.encode()) if is_object(arguments) else None
    if item["type"] == "custom_tool_call":
        text = parsed and parsed.get("input")
        return {**item, "input": text if isinstance(text, str) else arguments}
    del item["name"]
    return {**item, "arguments": arguments if parsed is None else parsed}


def _list_tools(parent: Item) -> list[tuple[Item, str | None]]:
    """Return each of `parent`'s tools with its namespace."""
    tools: list[tuple[Item, str | None]] = []
    for tool in get_object_list(parent, "tools"):
        if tool.get("type") == "namespace":
            tools += ((nested, get_field(tool, "name", str)) for nested in get_object_list(tool, "tools"))
        else:
            tools.append((tool, None))
    return tools


def _convert_tool(call: ModelCall, tool: Item, namespace: str | None) -> Item:
    description = get_field(tool, "description", str, "")
    if tool["type"] == _TOOL_SEARCH:
        call.client_tools[_TOOL_SEARCH] = {"type": "tool_search_call", "execution": "client"}
        schema = get_field(tool, "parameters", dict, {"type": "object"})
        return {"type": "function", "name": _TOOL_SEARCH, "description": description, "parameters": schema}
    client_tool = {"name": get_field(tool, "name", str), **({"namespace": namespace} if namespace else {})}
    name = get_function_name(client_tool)
    if tool["type"] == "custom":
        call.client_tools[name] = {**client_tool, "type": "custom_tool_call"}
        if grammar := get_field(get_field(tool, "format", dict, {}), "definition", str, ""):
            description = f"{description}\n\n`input` follows this grammar:\n{grammar}".lstrip("\n")
        return {"type": "function", "description": description, "parameters": _CUSTOM_TOOL_SCHEMA, "name": name}
    if namespace:
        call.client_tools[name] = {**client_tool, "type": "function_call"}
    function = {**_remove_key(tool, "defer_loading"), "name": name}
    match tool:
        case {"parameters": {"properties": dict(properties)}}:
            # OpenAI's server would encrypt such an argument, and Codex would pass it on to a subagent as text.
            plain = {key: _remove_key(value, "encrypted") for key, value in properties.items()}
            function["parameters"] = {**tool["parameters"], "properties": plain}
    return function


def _remove_key(value: Any, key: str) -> Any:
    """Return `value` without `key`. It is not modified, and may be any JSON value."""
    if isinstance(value, dict) and key in value:
        return {name: field for name, field in value.items() if name != key}
    return value
