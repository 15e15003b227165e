"""The hooks that a plugin may implement."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pluggy

from gym_host.distribution import PROJECT

if TYPE_CHECKING:
    from gym_host.agents.base import BaseAgent
    from gym_host.episodes.environment import AnyEnvironment
    from gym_host.episodes.tasks import Task
    from gym_host.tools.specs import EpisodeToolset

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def gym_environments() -> Iterable[type[AnyEnvironment]] | None:
    """Return environment classes."""


@hookspec
def gym_toolsets() -> Iterable[type] | None:
    """Return toolset classes, each built for every episode and served beside the environment's tools."""


@hookspec
def gym_task_toolsets(task: Task, environment: AnyEnvironment) -> EpisodeToolset | None:
    """Return a toolset built from `task`, or `None`."""


@hookspec
def gym_agents() -> Iterable[type[BaseAgent[Any]]] | None:
    """Return agent classes, chosen with `--agent NAME`."""


@hookspec
def gym_episode_finished(rollout: dict[str, Any]) -> object:
    """Receive a finished episode, for logging and export. May be `async`; an exception does not affect the episode."""


@hookspec
def gym_evaluation_finished(summary: dict[str, Any]) -> object:
    """Receive an evaluation's summary, setup and rollouts path. May be `async`; an exception is only logged."""


@hookspec
def gym_routes(host: Any) -> object:
    """Return a FastAPI `APIRouter` to serve under `/v1/plugins/<name>`. `host` is a running `Host`. May be `async`."""


@hookspec
def gym_builtin_configure_gateway(config: Any) -> None:
    """Private. Add middleware or tool routes to a `GatewayConfig`, before the gateway is constructed."""


@hookspec
def gym_builtin_routes(routes: Any) -> None:
    """Private. Add a protocol's routes, under `/v1/` or a reserved name, to `Routes`."""


@hookspec
def gym_builtin_gateway_created(runtime: Any, router: Any, gateway: Any) -> None:
    """Private. Called with the finished `Gateway`, in `eval` too."""


@hookspec
def gym_builtin_create_checkpoints(runtime: Any) -> Any:
    """Private. Return the `Checkpoints` of the runtime's `EpisodeService`. Called when they are first needed."""


@hookspec
def gym_builtin_describe_environment(runtime: Any, loaded: Any) -> dict[str, Any] | None:
    """Private. Return the digests and settings of a `LoadedEnvironment`, in the form of a rollout's `run.setup`."""


@hookspec
def gym_builtin_banner_lines(url: str) -> list[str] | None:
    """Private. Return lines for the banner that the server at `url` prints when it is ready."""


PRIVATE_HOOKS = tuple(name for name in dir() if name.startswith("gym_builtin_"))
HOOKS = tuple(name for name in dir() if name.startswith("gym_") and name not in PRIVATE_HOOKS)
