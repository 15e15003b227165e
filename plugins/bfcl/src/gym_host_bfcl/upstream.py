"""Loader for the upstream package `bfcl-eval`, without its dependencies or import side effects."""

import builtins
import functools
import importlib
import importlib.metadata
import importlib.util
import json
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from gym_host import ConfigurationError

VERSION = "2026.3.23"
INSTALL = f"pip install --no-deps bfcl-eval=={VERSION}"
MODEL = "host"
"""The checker looks up by model name whether `a.b` was sent as `a_b`. This plugin always sends `a_b`."""

_STUBBED_MODULES = (
    "bfcl_eval.constants.eval_config",  # creates directories in site-packages
    "bfcl_eval.constants.model_config",  # imports every provider's SDK
    "bfcl_eval.model_handler.parser",
    "bfcl_eval.utils",
    "filelock",
    "tenacity",
)


@functools.cache
def load_module(name: str) -> ModuleType:
    """Load a private copy of `bfcl_eval.<name>` with `_STUBBED_MODULES` stubbed. It is not added to `sys.modules`."""
    _get_package_directory()
    spec = importlib.util.find_spec(f"bfcl_eval.{name}")
    assert spec is not None and spec.loader is not None
    loaded = importlib.util.module_from_spec(spec)
    vars(loaded)["__builtins__"] = {**vars(builtins), "__import__": _import_or_stub}
    spec.loader.exec_module(loaded)
    return loaded


def read_rows(path: str) -> list[dict[str, Any]]:
    """Read the JSON Lines file at `path`, relative to the package's data directory."""
    with (_get_package_directory() / "data" / path).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


@functools.cache
def _get_package_directory() -> Path:
    try:
        distribution = importlib.metadata.distribution("bfcl-eval")
    except importlib.metadata.PackageNotFoundError:
        raise ConfigurationError(f"bfcl needs the package bfcl-eval. Install it without torch: {INSTALL}") from None
    if distribution.version != VERSION:
        raise ConfigurationError(
            f"bfcl needs bfcl-eval {VERSION}, but {distribution.version} is installed. Run: {INSTALL}"
        )
    return Path(importlib.import_module("bfcl_eval").__path__[0])


def _import_or_stub(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    if not name.startswith(_STUBBED_MODULES):
        return builtins.__import__(name, globals, locals, fromlist, level)
    stubs = {"MODEL_CONFIG_MAPPING": {MODEL: SimpleNamespace(underscore_to_dot=True)}}
    return SimpleNamespace(**{attribute: stubs.get(attribute) for attribute in fromlist if attribute != "*"})
