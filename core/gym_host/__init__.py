"""gym-host: a host for the environments in which LLM agents are trained and evaluated.

The names here, in `gym_host.testing` and in `gym_host.trl` are the public API. Every other module is private.
"""

# The names load on first access, so that the command handles Ctrl-C before any slow import, `typing` included.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gym_host.public_api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            from importlib import import_module

            exports = import_module("gym_host.public_api")
            if name == "__all__" or name in exports.__all__:
                globals()[name] = getattr(exports, name)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
