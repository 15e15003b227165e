"""`gym-host tasks`: print the tasks as JSON Lines, with their first input and tools or as plain rows."""

import functools
import sys
from dataclasses import replace
from typing import Annotated, BinaryIO

import typer

from gym_host.cli.options import with_options
from gym_host.cli.terminal import print_notice, reserve_stdout
from gym_host.concurrency import process
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.episodes.tasks import to_task_row
from gym_host.errors import EpisodeError
from gym_host.models.usage_context import on_model_call
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.serialization import encode

_ROWS_HINT = "--rows lists the tasks without playing them."


@with_options
def tasks(
    setup: Setup,
    choice: SelectionOptions,
    rows: Annotated[bool, typer.Option("--rows", help="Print the rows alone, and start no episode.")] = False,
) -> None:
    """Print the tasks as JSON Lines. Each has its opening input, its tools and its task_source.

    To learn those, it plays each task up to the agent's first turn. If a simulated user speaks first, that calls its
    model once for each task. --rows plays nothing.
    """
    if not process.run(_print_tasks(replace(setup, choice=choice), sys.stdout.buffer, rows)):
        raise typer.Exit(1)


async def _print_tasks(setup: Setup, output: BinaryIO, rows_only: bool) -> bool:
    is_complete = True
    with reserve_stdout():
        async with Runtime(setup) as runtime:
            for loaded in runtime.catalog:
                source = {"task_source": loaded.name} if len(runtime.catalog) > 1 else {}
                warning = (
                    f"{loaded.name} calls a model to open a task, so this listing does that for each; {_ROWS_HINT}"
                )
                on_model_call.set(functools.cache(functools.partial(print_notice, warning)))
                for task in loaded.tasks.values():
                    try:
                        row = to_task_row(task) | source if rows_only else await runtime.service.collate(loaded, task)
                        output.write(encode(row) + b"\n")
                    except (EpisodeError, ValueError) as error:
                        is_complete = False
                        print_notice(f"task {task.task_id!r} of {loaded.name} does not open: {error}")
    output.flush()
    if not is_complete and not rows_only:
        print_notice(_ROWS_HINT)
    return is_complete
