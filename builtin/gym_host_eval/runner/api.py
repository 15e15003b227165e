"""`evaluate()`: `gym-host eval` as a call. `import gym_host` loads this module, so its imports are few."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gym_host.concurrency.sync_bridge import run_sync
from gym_host.plugins.loading import PluginSource
from gym_host.runtime.host import Tasks


@dataclass(frozen=True, slots=True, repr=False)
class Evaluation:
    """What `evaluate()` returns. With an `output`, both fields cover the whole file."""

    summary: dict[str, Any]
    """What `gym-host eval --json` prints."""
    rollouts: list[dict[str, Any]]
    """The lines of the rollouts file, in the order in which they ended."""

    def __repr__(self) -> str:
        figures = ("mean_reward", "mean_reward_floor", "episodes", "masked", "failures")
        return f"<Evaluation {' '.join(f'{key}={self.summary[key]}' for key in figures)}>"


def evaluate(
    plugins: Iterable[PluginSource] | PluginSource = (),
    *,
    settings: Mapping[str, Any] | None = None,
    tasks: Tasks = None,
    output: str | os.PathLike[str] | None = None,
    url: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Play and grade tasks, as `gym-host eval` does. It works while an event loop is running, as in a notebook.

    `plugins`, `settings` and `tasks` are `Host`'s. `options` are named as the flags are, such as `model_url=URL`.
    Raises `ConfigurationError` for an operator's mistake.
    """
    return run_sync(
        evaluate_async(plugins, settings=settings, tasks=tasks, output=output, url=url, progress=progress, **options)
    )


async def evaluate_async(
    plugins: Iterable[PluginSource] | PluginSource = (),
    *,
    settings: Mapping[str, Any] | None = None,
    tasks: Tasks = None,
    output: str | os.PathLike[str] | None = None,
    url: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """`evaluate()` on the caller's event loop."""
    from gym_host_eval.runner.from_python import run_from_keywords

    return Evaluation(*await run_from_keywords(plugins, settings, tasks, output, url, options, quiet=not progress))
