"""The soak test environment of `eval_workers.py`: the BIRD-Interact sample combined with the tests' faulty plugin."""

import runpy
from dataclasses import replace
from pathlib import Path
from typing import Any

from gym_host import Environment, Grade, ReferenceTurn, hookimpl
from gym_host_bird_interact.environment import BirdInteractEnvironment

Unruly: Any = runpy.run_path(str(Path(__file__).parents[1] / "tests/concurrency/isolation/unruly.py"))["Unruly"]


class MixedEnvironment(Environment):
    """Routes a task with a `sql` field to the first BIRD task, whose agent runs that SQL and then submits the gold."""

    name = "mixed"

    def lifespan(self) -> Any:
        self._unruly, self._bird = Unruly(), BirdInteractEnvironment()
        self._unruly.settings, self._bird.settings = Unruly.Settings(), self._bird.Settings(sql_timeout=0.5)
        return self._bird.lifespan()

    async def run(self, request: Any, cleanup: Any) -> Grade:
        if hasattr(request.task, "sql"):
            return await self._bird.run(replace(request, task=next(iter(self._bird.tasks()))), cleanup)
        return await self._unruly.run(request, cleanup)

    async def solve(self, task: Any, turn: ReferenceTurn) -> str | None:
        if not hasattr(task, "sql"):
            return await self._unruly.solve(task, turn)
        if task.sql:
            await turn.call("execute_sql", {"sql": task.sql})
        return await self._bird.solve(next(iter(self._bird.tasks())), turn)


@hookimpl
def gym_environments() -> list[type[MixedEnvironment]]:
    return [MixedEnvironment]
