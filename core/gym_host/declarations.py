"""Private hooks by which built-in plugins declare commands and flags.

They are called before the command line is parsed, so they do not depend on which plugins are enabled. A module that
implements one must import quickly, as must its package.
"""

import functools
from typing import Any

import pluggy

from gym_host.distribution import COMMANDS_GROUP, OPTIONS_GROUP, get_builtin_entry_points

_PROJECT = "gym_host_declarations"
_hookspec = pluggy.HookspecMarker(_PROJECT)
declaration = pluggy.HookimplMarker(_PROJECT)


class CommandHooks:
    """Implemented by the modules in `COMMANDS_GROUP`."""

    @_hookspec
    def gym_commands(self) -> dict[str, str] | None:
        """Return `module:function` by command name. Only the chosen command's module is imported."""

    @_hookspec
    def gym_common_options(self) -> list[str] | None:
        """Return the options of these commands that `--help` lists first."""

    @_hookspec
    def gym_config_keys(self) -> list[str] | None:
        """Return the `--config` keys of these commands, which the other commands accept and ignore."""


class OptionHooks:
    """Implemented by the modules in `OPTIONS_GROUP`. `options` is an `AgentOptions`."""

    @_hookspec
    def gym_agent_options(self) -> type | None:
        """Return an `Options` model whose fields are added to `AgentOptions`."""

    @_hookspec
    def gym_server_options(self) -> type | None:
        """Return an `Options` model whose fields are added to `ServerOptions`."""

    @_hookspec
    def gym_plugin_options(self) -> type | None:
        """Return an `Options` model whose fields are added to `PluginOptions`."""

    @_hookspec
    def gym_generated_plugins(self, options: Any) -> list[Any] | None:
        """Return the `Plugin` objects that `options`, a `PluginOptions`, define."""

    @_hookspec
    def gym_stored_identity(self, options: Any) -> tuple[str, str] | None:
        """Return the replica id and the secret of a host whose episodes outlive it. `options` are `ServerOptions`."""

    @_hookspec
    def gym_implied_plugin(self, options: Any) -> str | None:
        """Return the name of a plugin that `options` enable."""

    @_hookspec
    def gym_check_agent(self, options: Any, agent_class: type) -> None:
        """Raise `ConfigurationError` if `options` do not apply to `agent_class`."""

    @_hookspec
    def gym_check_keyless_server(self, options: Any) -> None:
        """Raise `ConfigurationError` if serving with `options` requires an API key or `--no-auth`."""


@functools.cache
def get_command_hooks() -> pluggy.HookRelay:
    return _load_hooks(CommandHooks, COMMANDS_GROUP)


@functools.cache
def get_option_hooks() -> pluggy.HookRelay:
    return _load_hooks(OptionHooks, OPTIONS_GROUP)


def _load_hooks(specifications: type, group: str) -> pluggy.HookRelay:
    manager = pluggy.PluginManager(_PROJECT)
    manager.add_hookspecs(specifications)
    for name, point in reversed(get_builtin_entry_points(group).items()):  # pluggy calls the last one first
        manager.register(point.load(), name)
    return manager.hook
