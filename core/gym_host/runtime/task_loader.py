"""Loading each environment's tasks from `--tasks` or from its `tasks()`, in one pass over the source."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gym_host.datasets.columns import apply_column_map
from gym_host.datasets.selection import TaskSelector
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.datasets.task_file_options import DEFAULT_FILE_OPTIONS, TaskFileOptions
from gym_host.datasets.task_files import iter_tasks_with_ids, read_source_rows
from gym_host.episodes.tasks import Task, to_task_row
from gym_host.errors import ConfigurationError, suggest
from gym_host.plugins.discovery import normalize_name
from gym_host.plugins.loading import wrap_plugin_errors
from gym_host.runtime.auto_settings import get_auto_settings, resolve_auto_settings
from gym_host.runtime.catalog import Catalog, LoadedEnvironment

log = logging.getLogger(__name__)

TaskSource = str | os.PathLike[str] | Iterable[Task | Mapping[str, Any]]
"""A file or a directory, or the tasks themselves."""

_OPEN_TASK = {"task_id": "explore", "prompt": "Try the tools that you have, and say what they can do."}


class TaskLoader:
    """Call `load_sources()`, then `load_own_tasks()` for each remaining environment, then `check_selection()`."""

    def __init__(
        self,
        catalog: Catalog,
        sources: Mapping[str, TaskSource],
        column_map: Mapping[str, str],
        file_options: TaskFileOptions,
        choice: SelectionOptions,
        *,
        has_only_toolsets: bool,
        log_resolved_settings: bool,
    ) -> None:
        self._catalog = catalog
        self._sources = sources
        self._column_map = column_map
        self._file_options = file_options
        self._selector = TaskSelector(choice, [loaded.name for loaded in catalog])
        self._has_only_toolsets = has_only_toolsets
        self._log_resolved_settings = log_resolved_settings
        self._resolved_environments: set[str] = set()

    def load_sources(self) -> None:
        """Replace the tasks of each environment that `--tasks` names."""
        for name, source in self._sources.items():
            loaded, read_before = self._find_environment(name), self._selector.read_count
            rows = apply_column_map(read_source_rows(source, loaded.task_type, self._file_options), self._column_map)
            loaded.tasks = self._select_tasks(loaded, iter_tasks_with_ids(rows, loaded.task_type))
            loaded.has_own_tasks = False
            if self._selector.read_count == read_before:
                origin = os.fspath(source) if isinstance(source, str | os.PathLike) else "the list of tasks"
                raise ConfigurationError(f"{origin} holds no tasks.")

    def load_own_tasks(
        self, loaded: LoadedEnvironment, needed_ids: Mapping[str, Collection[str]] | None
    ) -> dict[str, Task]:
        """Return the selected tasks of `tasks()`. With `needed_ids`, by environment, read only up to those."""
        source = [_OPEN_TASK] if self._has_only_toolsets else loaded.environment.tasks()
        uses_options = not self._sources and not self._has_only_toolsets
        rows = read_source_rows(
            source if isinstance(source, Path) else iter(source),
            loaded.task_type,
            self._file_options if uses_options else DEFAULT_FILE_OPTIONS,
            list_name="tasks()",
        )
        tasks = iter_tasks_with_ids(apply_column_map(rows, self._column_map if uses_options else {}), loaded.task_type)
        if needed_ids is None:
            return self._select_tasks(loaded, tasks)
        if not (task_ids := needed_ids.get(loaded.name)):
            return {}
        selector = TaskSelector(
            SelectionOptions.model_construct(task_id=list(task_ids))
        )  # unchecked: a task may have gone since
        return selector.select_tasks(loaded.name, tasks, to_task_row)

    def check_selection(self) -> None:
        """Raise `ConfigurationError` for a `--task-id`, `--where` or `--shard` that matched nothing."""
        self._selector.check()

    def _select_tasks(self, loaded: LoadedEnvironment, tasks: Iterator[tuple[str, Task]]) -> dict[str, Task]:
        selection = self._selector.start_selection(loaded.name, to_task_row)
        if loaded.name not in self._resolved_environments and get_auto_settings(loaded.environment):
            self._resolved_environments.add(loaded.name)
            self._resolve_settings(loaded, selection.observe(tasks))
        return selection.finish(tasks)

    def _resolve_settings(self, loaded: LoadedEnvironment, tasks: Iterator[Task]) -> None:
        read_errors: list[ConfigurationError] = []

        def iter_tasks() -> Iterator[Task]:
            try:
                yield from tasks
            except ConfigurationError as error:
                read_errors.append(error)
                raise

        try:
            with wrap_plugin_errors(f"environment {loaded.name!r} cannot resolve its auto settings"):
                resolved = resolve_auto_settings(loaded.environment, iter_tasks())
        finally:
            if read_errors:  # also if the environment caught it, since the remaining rows would be lost
                raise read_errors[0]
        if resolved and self._log_resolved_settings:
            values = ", ".join(f"{name}={value}" for name, value in resolved.items())
            message = "gym-host: %s resolved its auto settings from the tasks: %s"
            log.warning(message, loaded.name, values, extra={"is_note": True})

    def _find_environment(self, name: str) -> LoadedEnvironment:
        key = normalize_name(name)
        matches = [loaded for loaded in self._catalog if key == normalize_name(loaded.name)]
        matches = matches or [loaded for loaded in self._catalog if key in ("", loaded.plugin.name)]
        if len(matches) != 1:
            hint = suggest(name, (loaded.name for loaded in self._catalog))
            raise ConfigurationError(f"write --tasks NAME=FILE, where NAME is one environment; {hint}")
        return matches[0]
