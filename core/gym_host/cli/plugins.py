"""`gym-host plugins`: list the installed plugins."""

from collections.abc import Iterator
from typing import Annotated

import typer

from gym_host.cli.terminal import escape_unprintable
from gym_host.distribution import OPTIONAL_GROUP, REQUIRED_GROUP, get_builtin_entry_points
from gym_host.errors import ConfigurationError
from gym_host.plugins.discovery import find_installed_plugins
from gym_host.plugins.hookspecs import PRIVATE_HOOKS
from gym_host.plugins.loading import load_plugins
from gym_host.plugins.manager import PluginManager
from gym_host.tools.specs import EpisodeToolset
from gym_host.tools.typed import get_class_specs


def list_plugins(
    plugin: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this plugin, or .py file. Repeatable.")
    ] = None,
) -> None:
    """List the installed plugins, what each offers, and why one does not load."""
    entry_points = find_installed_plugins()
    required, optional = get_builtin_entry_points(REQUIRED_GROUP), get_builtin_entry_points(OPTIONAL_GROUP)
    for name in plugin or entry_points:
        package = entry_points[name][0].dist if name in entry_points else None
        origin = f" ({package.name} {package.version})" if package else ""
        default = ", enabled by default" if name in optional else ", always enabled" if name in required else ""
        typer.echo(f"{name}{origin}{default}")
        try:
            lines = list(_describe_plugin(PluginManager(load_plugins([name]))))
        except ConfigurationError as error:
            lines = [str(error)]
        for line in lines:
            typer.echo(f"  {escape_unprintable(line)}")


def _describe_plugin(loaded: PluginManager) -> Iterator[str]:
    if any(map(loaded.get_implementers, PRIVATE_HOOKS)):
        yield _get_summary_line(loaded.plugins[0].namespace)
    kinds = {"environment": loaded.environments, "toolset": loaded.toolsets, "agent": loaded.agents}
    for kind, classes in kinds.items():
        for _, cls in classes:
            summary = _get_summary_line(cls)
            if kind == "toolset" and not issubclass(cls, EpisodeToolset):
                summary = ", ".join(spec.name for spec in get_class_specs(cls))
            yield f"{kind} {getattr(cls, 'name', cls.__name__)}{': ' if summary else ''}{summary}"
            if fields := getattr(getattr(cls, "Settings", None), "model_fields", None):
                yield f"  settings: {', '.join(fields)}"
    for hook in filter(loaded.get_implementers, ("gym_episode_finished", "gym_routes", "gym_task_toolsets")):
        yield f"hook {hook}"


def _get_summary_line(documented: object) -> str:
    return (documented.__doc__ or "").strip().partition("\n")[0]
