"""The served environments and their tasks, and their lookup for a request."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from inspect import cleandoc
from itertools import islice
from typing import Any

from gym_host.datasets.cells import Cells
from gym_host.datasets.search import build_preview, find_matching_tasks
from gym_host.datasets.task_files import to_task
from gym_host.episodes.environment import AnyEnvironment, BaseEnvironmentServer, get_task_type, has_reference
from gym_host.episodes.tasks import Task, to_task_row
from gym_host.errors import ConfigurationError, HostError, find_closest_name, suggest
from gym_host.plugins.discovery import normalize_name
from gym_host.plugins.loading import Plugin


@dataclass(eq=False)
class LoadedEnvironment:
    """One environment and its tasks."""

    plugin: Plugin
    environment: AnyEnvironment
    tasks: dict[str, Task] = field(default_factory=dict)
    has_own_tasks: bool = True

    def __post_init__(self) -> None:
        self.name = self.environment.name
        self.task_type = get_task_type(type(self.environment))

    def get_task(self, task_id: str | None = None, row: Mapping[str, Any] | None = None) -> Task:
        """Return the task built from `row`, else the task with `task_id`, else the first task."""
        if row is not None:
            try:
                fields = {**row, "task_id": task_id} if task_id else dict(row)
                return to_task(Cells(fields) if isinstance(row, Cells) else fields, self.task_type)
            except ValueError as error:
                raise HostError(422, f"The task does not fit the environment {self.name}: {error}.") from None
        if task_id is None:
            if not self.tasks:
                raise HostError(422, f"The environment {self.name} has no tasks of its own; send one as 'task'.")
            return next(iter(self.tasks.values()))
        if task_id not in self.tasks:
            match = find_closest_name(task_id[:100], self.tasks)
            hint = f"did you mean {match!r}?" if match else "GET /v1/tasks lists them."
            raise HostError(404, f"The environment {self.name} has no task {task_id[:100]!r}; {hint}")
        return self.tasks[task_id]

    def is_same_task(self, task_id: str, row: Mapping[str, Any]) -> bool:
        """Return whether the recorded `row` still equals the task with `task_id`."""
        known = self.tasks[task_id]
        if row == to_task_row(known):
            return True
        try:  # rows differ for one task if it holds a set, or if its class has gained a field with a default
            return self.get_task(task_id, row).model_dump() == known.model_dump()
        except HostError:
            return False

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "plugin": self.plugin.name,
            "description": cleandoc(type(self.environment).__doc__ or ""),
            "tasks": len(self.tasks),
            "has_reference": has_reference(self.environment),
            "has_metrics": type(self.environment).metrics is not BaseEnvironmentServer.metrics,
        }


class Catalog:
    """The served environments, in the order of their plugins."""

    def __init__(self) -> None:
        self._loaded: dict[str, LoadedEnvironment] = {}

    def __iter__(self) -> Iterator[LoadedEnvironment]:
        return iter(self._loaded.values())

    def __len__(self) -> int:
        return len(self._loaded)

    def add(self, loaded: LoadedEnvironment) -> None:
        if other := self._loaded.get(normalize_name(loaded.name)):
            raise ConfigurationError(
                f"{other.plugin.label} and {loaded.plugin.label} both offer an environment named "
                f"{loaded.name!r}; enable one of them."
            )
        self._loaded[normalize_name(loaded.name)] = loaded

    def select_environment(self, environment: str | None = None, *hints: object) -> LoadedEnvironment:
        """Return the named `environment`, else the only one, else the first that one of `hints` names."""
        if environment is not None:
            if loaded := self._loaded.get(normalize_name(environment)):
                return loaded
            hint = suggest(environment[:100], (loaded.name for loaded in self))
            raise HostError(422, f"There is no environment {environment[:100]!r} here; {hint}")
        if len(self._loaded) == 1:
            return next(iter(self))
        for name in hints:
            if isinstance(name, str) and (loaded := self._loaded.get(normalize_name(name.partition(":")[0]))):
                return loaded
        names = ", ".join(loaded.name for loaded in self)
        raise HostError(422, f"Several environments are served ({names}); name one as 'environment'.")

    def select_environment_for_row(
        self, environment: str | None, row: Mapping[str, Any] | None, *hints: object
    ) -> LoadedEnvironment:
        """Like `select_environment`, with hints from `row`, whose `environment` may be only a dataset column."""
        row = row or {}
        return self.select_environment(
            environment, row.get("environment"), *hints, row.get("taskset"), row.get("task_source")
        )

    def get_page(self, environment: str | None, offset: int, limit: int, search: str = "") -> dict[str, Any]:
        """Return one page of the tasks that match `search`, from `environment` or else from all."""
        chosen = [self.select_environment(environment)] if environment is not None else list(self)
        found = {loaded.name: find_matching_tasks(loaded.tasks.values(), search) for loaded in chosen}
        total = sum(map(len, found.values()))
        offset = min(offset, total)
        listed = ((name, task) for name, tasks in found.items() for task in tasks)
        tasks = [
            {
                "environment": name,
                "task_id": task.task_id,
                "task": to_task_row(task),
                "preview": build_preview(task, search),
            }
            for name, task in islice(listed, offset, offset + limit)
        ]
        return {
            "tasks": tasks,
            "total": total,
            "next_offset": offset + limit if offset + limit < total else None,
        }
