"""The flags by which built-in plugins generate further plugins."""

from gym_host.declarations import get_option_hooks
from gym_host.limits import Options


class _NoOptions(Options):
    """Plugins"""


class PluginOptions(*get_option_hooks().gym_plugin_options(), _NoOptions):  # type: ignore[misc]
    """Plugins"""
