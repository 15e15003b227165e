"""`gym-host tools`: list the tools that the enabled plugins serve."""

import json
from dataclasses import replace
from itertools import groupby, islice
from operator import itemgetter
from typing import Annotated, Any

import typer

from gym_host.cli.options import with_options
from gym_host.cli.terminal import escape_unprintable, print_notice, reserve_stdout
from gym_host.concurrency import process
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.episodes.tasks import Task
from gym_host.errors import ConfigurationError, EpisodeError
from gym_host.runtime.catalog import LoadedEnvironment
from gym_host.runtime.extensions import added_toolsets
from gym_host.runtime.runtime import Runtime, Setup


@with_options
def list_tools(
    setup: Setup,
    choice: SelectionOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, with one object for each tool.")] = False,
) -> None:
    """List the served tools, with their owners and schemas.

    It opens the first task of each environment. For tools that vary by task, select the tasks to open.
    """
    rows = process.run(_collect_tools(replace(setup, choice=choice)))
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
        return
    if not rows:
        print_notice("no tools are served.")
    for environment, tools in groupby(rows, itemgetter("environment")):
        typer.echo(f"environment {environment}")
        for tool in tools:
            schema = json.dumps(tool["parameters"], ensure_ascii=False)
            lines = [*filter(str.strip, tool["description"].splitlines()), schema]
            for line in (f"  {tool['name']} ({tool['owner']})", *(f"    {line}" for line in lines)):
                typer.echo(escape_unprintable(line))


async def _collect_tools(setup: Setup) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    with reserve_stdout():
        async with Runtime(setup) as runtime:
            for loaded in runtime.catalog:
                if not loaded.tasks and not setup.choice.model_fields_set:
                    print_notice(f"{loaded.name} has no task to open, so its tools are not listed; give --tasks FILE.")
                for task in islice(loaded.tasks.values(), None if setup.choice.model_fields_set else 1):
                    rows |= {repr(row): row for row in await _describe_task_tools(runtime, loaded, task)}
    return list(rows.values())


async def _describe_task_tools(runtime: Runtime, loaded: LoadedEnvironment, task: Task) -> list[dict[str, Any]]:
    with added_toolsets.set([]):
        try:
            row = await runtime.service.collate(loaded, task)
        except (EpisodeError, ValueError) as error:
            raise ConfigurationError(f"task {task.task_id!r} of {loaded.name} does not open: {error}") from None
        owners = {spec.name: owner.name for owner, toolset in added_toolsets.get() or () for spec in toolset.specs()}
    return [
        {
            "name": tool["name"],
            "owner": owners.get(tool["name"], loaded.plugin.name),
            "environment": loaded.name,
            "description": tool.get("description") or "",
            "parameters": tool.get("parameters") or {},
        }
        for tool in row["responses_create_params"]["tools"]
        if "name" in tool
    ]
