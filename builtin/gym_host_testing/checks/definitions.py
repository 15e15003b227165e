"""Checks of what a plugin declares: its tasks and its tools."""

from collections.abc import AsyncIterator, Iterator

from jsonschema import Draft202012Validator, SchemaError, validators

from gym_host.errors import EpisodeError, describe
from gym_host.models.items import Item
from gym_host_testing.checks.report import Finding, Level
from gym_host_testing.checks.schemas import MAX_TOOL_COUNT, find_refused_constructs
from gym_host_testing.checks.trials import CheckContext


async def check_tasks(context: CheckContext) -> AsyncIterator[Finding]:
    """Invalid rows and duplicate ids have already been rejected at startup."""
    loaded = context.loaded
    if not loaded.tasks:
        yield Finding("there are no tasks", "Yield some from tasks(), or give --tasks FILE.")
    elif loaded.has_own_tasks and not context.runtime.has_only_toolsets:
        try:
            reloaded = context.runtime.load_own_tasks(loaded)
        except Exception as error:
            yield Finding(f"a second call of tasks() fails: {describe(error)}", "Make each call read the tasks anew.")
            return
        if missing := loaded.tasks.keys() - reloaded.keys():
            yield Finding(
                f"a second call of tasks() does not give the task {min(missing)!r}",
                "Give the same tasks under the same ids each time, since workers and resumed runs rely on it.",
            )


async def check_tools(context: CheckContext) -> AsyncIterator[Finding]:
    """Open each task, since the host rejects an invalid or duplicate tool name only when it is served."""
    # An environment may have to keep the schemas of a published benchmark.
    refusal_level: Level = "FAIL" if context.runtime.has_only_toolsets else "warn"
    for task in context.tasks:
        try:
            row = await context.runtime.service.collate(context.loaded, task)
        except (EpisodeError, ValueError) as error:
            yield Finding(f"task {task.task_id!r} does not open: {error}", "Fix what run() does before respond().")
            continue
        context.tools[task.task_id] = row["responses_create_params"]["tools"]
        if (count := len(context.tools[task.task_id])) > MAX_TOOL_COUNT:
            hint = "Select some with --toolset NAME.include=TOOLS."
            yield Finding(f"{count} tools are served, and some model servers take {MAX_TOOL_COUNT}", hint, "warn")
        for tool in context.tools[task.task_id]:
            for finding in _check_tool_definition(tool, refusal_level) if tool.get("type") == "function" else ():
                yield finding


def _check_tool_definition(tool: Item, refusal_level: Level) -> Iterator[Finding]:
    name, schema = tool.get("name"), tool.get("parameters") or {}
    hint = 'Make its parameters a JSON Schema of "type": "object"; model APIs refuse others.'
    try:
        Draft202012Validator.check_schema({"$schema": schema.get("$schema", "")})
        validators.validator_for(schema, default=Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        location = ".".join(map(str, error.absolute_path))
        yield Finding(f"the schema of tool {name} is invalid at {location}: {error.message[:200]}", hint)
    else:
        if schema.get("type") != "object":
            yield Finding(f"the schema of tool {name} does not describe an object", hint)
        hint = "Some model servers refuse every request that has such a tool. Change its schema, or exclude it."
        for construct in find_refused_constructs(schema):
            yield Finding(f"the schema of tool {name} {construct}", hint, refusal_level)
    if not tool.get("description"):
        yield Finding(f"tool {name} has no description", "Write a docstring: it is all that the model reads.", "warn")
